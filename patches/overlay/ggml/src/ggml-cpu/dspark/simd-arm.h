// The vector operations for NEON with dot products. Included by simd.h; simd-x86.h says what each one does.
//
// A vector is a pair of registers, so that each value that is broadcast serves eight lanes.
#pragma once

#include <arm_neon.h>

namespace dspark::simd {

struct ints {
    int32x4_t low, high;
};

struct floats {
    float32x4_t low, high;
};

#ifdef __ARM_FEATURE_MATMUL_INT8
#    define DSPARK_I8MM
constexpr const char * VARIANT = "neon-i8mm";
#else
constexpr const char * VARIANT = "neon-dotprod";
#endif

constexpr int HALVES = 1;
constexpr int LANES  = 8;

DSPARK_INLINE int32x4_t load_words(const void * p, size_t offset = 0) {
    return vreinterpretq_s32_s8(vld1q_s8(static_cast<const int8_t *>(p) + offset));
}

DSPARK_INLINE int32x4_t shift_words(int32x4_t v, int left) {
    return vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(v), vdupq_n_s32(left)));
}

DSPARK_INLINE float32x4_t widen(uint16x4_t halves) {
    return vcvt_f32_f16(vreinterpret_f16_u16(halves));
}

// clang-format off
DSPARK_INLINE uint16x8_t load128(const void * p)       { return vreinterpretq_u16_s32(load_words(p)); }
DSPARK_INLINE ints   load256(const void * p)           { return { load_words(p), load_words(p, 16) }; }
DSPARK_INLINE void   prefetch(const char * p)          { __builtin_prefetch(p, 0, 2); }
DSPARK_INLINE float  half_to_float(uint16_t half)      { return vgetq_lane_f32(widen(vdup_n_u16(half)), 0); }
DSPARK_INLINE float  sum8(floats v)                    { return vaddvq_f32(vaddq_f32(v.low, v.high)); }
DSPARK_INLINE float  max8(floats v)                    { return vmaxvq_f32(vmaxq_f32(v.low, v.high)); }
DSPARK_INLINE floats as_floats(ints v)                 { return { vreinterpretq_f32_s32(v.low), vreinterpretq_f32_s32(v.high) }; }
DSPARK_INLINE floats half_of(floats v, int)            { return v; }
DSPARK_INLINE floats load(const float * p)             { return { vld1q_f32(p), vld1q_f32(p + 4) }; }
DSPARK_INLINE void   store(float * p, floats v)        { vst1q_f32(p, v.low); vst1q_f32(p + 4, v.high); }
DSPARK_INLINE floats splat(float x)                    { return { vdupq_n_f32(x), vdupq_n_f32(x) }; }
DSPARK_INLINE floats add(floats a, floats b)           { return { vaddq_f32(a.low, b.low), vaddq_f32(a.high, b.high) }; }
DSPARK_INLINE floats sub(floats a, floats b)           { return { vsubq_f32(a.low, b.low), vsubq_f32(a.high, b.high) }; }
DSPARK_INLINE floats mul(floats a, floats b)           { return { vmulq_f32(a.low, b.low), vmulq_f32(a.high, b.high) }; }
DSPARK_INLINE floats max(floats a, floats b)           { return { vmaxq_f32(a.low, b.low), vmaxq_f32(a.high, b.high) }; }
DSPARK_INLINE floats fma(floats a, floats b, floats c) { return { vfmaq_f32(c.low, a.low, b.low), vfmaq_f32(c.high, a.high, b.high) }; }
DSPARK_INLINE floats to_floats(ints v)                 { return { vcvtq_f32_s32(v.low), vcvtq_f32_s32(v.high) }; }
DSPARK_INLINE ints   splat32(int32_t x)                { return { vdupq_n_s32(x), vdupq_n_s32(x) }; }
DSPARK_INLINE ints   splat8(int8_t x)                  { return { vreinterpretq_s32_s8(vdupq_n_s8(x)), vreinterpretq_s32_s8(vdupq_n_s8(x)) }; }
DSPARK_INLINE ints   as_ints(floats v)                 { return { vreinterpretq_s32_f32(v.low), vreinterpretq_s32_f32(v.high) }; }
DSPARK_INLINE ints   add32(ints a, ints b)             { return { vaddq_s32(a.low, b.low), vaddq_s32(a.high, b.high) }; }
DSPARK_INLINE ints   pair_words(ints a, ints b)        { return { vsliq_n_s32(a.low, b.low, 16), vsliq_n_s32(a.high, b.high, 16) }; }
DSPARK_INLINE ints   mul32(ints a, ints b)             { return { vmulq_s32(a.low, b.low), vmulq_s32(a.high, b.high) }; }
DSPARK_INLINE ints   bit_and(ints a, ints b)           { return { vandq_s32(a.low, b.low), vandq_s32(a.high, b.high) }; }
DSPARK_INLINE ints   bit_or(ints a, ints b)            { return { vorrq_s32(a.low, b.low), vorrq_s32(a.high, b.high) }; }
DSPARK_INLINE ints   bit_xor(ints a, ints b)           { return { veorq_s32(a.low, b.low), veorq_s32(a.high, b.high) }; }
DSPARK_INLINE ints   shift_left(ints v, int bits)      { return { shift_words(v.low, bits), shift_words(v.high, bits) }; }
DSPARK_INLINE ints   shift_right(ints v, int bits)     { return shift_left(v, -bits); }

// clang-format on

template <typename Half> DSPARK_INLINE floats widen_halves(Half half) {
    const uint16x8_t halves = half(0);
    return { widen(vget_low_u16(halves)), widen(vget_high_u16(halves)) };
}

DSPARK_INLINE floats widen_bytes(const char * p) {
    const int16x8_t words = vmovl_s8(vld1_s8(reinterpret_cast<const int8_t *>(p)));
    return to_floats({ vmovl_s16(vget_low_s16(words)), vmovl_high_s16(words) });
}

template <typename Vector> DSPARK_INLINE void pin(Vector & v) {
    asm volatile("" : "+w"(v.low), "+w"(v.high));
}

// NEON has no product of 16-bit pairs, so one register takes the first value of every pair, and one the second.
DSPARK_INLINE ints word_columns(ints pairs) {
    const int16x8x2_t apart = vuzpq_s16(vreinterpretq_s16_s32(pairs.low), vreinterpretq_s16_s32(pairs.high));
    return { vreinterpretq_s32_s16(apart.val[0]), vreinterpretq_s32_s16(apart.val[1]) };
}

DSPARK_INLINE ints add_word_dots(ints sum, ints columns, int32_t pair) {
    const int16x4_t both  = vreinterpret_s16_s32(vdup_n_s32(pair));
    const int16x8_t first = vreinterpretq_s16_s32(columns.low), second = vreinterpretq_s16_s32(columns.high);
    return { vmlal_lane_s16(vmlal_lane_s16(sum.low, vget_low_s16(first), both, 0), vget_low_s16(second), both, 1),
             vmlal_high_lane_s16(vmlal_high_lane_s16(sum.high, first, both, 0), second, both, 1) };
}

// Lane r of out[i] is lane i of row(r).
template <typename Row> DSPARK_INLINE void transpose4(Row row, int32x4_t * out) {
    const int32x4x2_t even = vzipq_s32(row(0), row(2));
    const int32x4x2_t odd  = vzipq_s32(row(1), row(3));
    for (int i = 0; i < 2; ++i) {
        out[2 * i]     = vzip1q_s32(even.val[i], odd.val[i]);
        out[2 * i + 1] = vzip2q_s32(even.val[i], odd.val[i]);
    }
}

template <typename Row> DSPARK_INLINE void transpose_words(Row row, ints * out) {
    int32x4_t low[4], high[4];
    transpose4([&](int r) { return load_words(row(r)); }, low);
    transpose4([&](int r) { return load_words(row(r + 4)); }, high);
    for (int i = 0; i < 4; ++i) {
        out[i] = { low[i], high[i] };
    }
}

}  // namespace dspark::simd
