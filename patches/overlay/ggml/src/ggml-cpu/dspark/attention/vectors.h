// The vector operations that only attention needs.
#pragma once

#include "../simd.h"

namespace dspark::simd {

// add_key_dots() adds to each lane its four bytes of a key times four signed bytes of a query, and add_value_dots()
// its bytes of four values times four unsigned weights. Where an instruction needs it, KEY_OFFSET or VALUE_OFFSET has
// been added to the cache's codes to make them unsigned.
//
// interleave_codes() takes 32 codes from each of CODES_A_LANE rows. It calls put(i, eight) with lanes 8*i to 8*i + 7,
// each of which holds one code of every row. The code at `index` goes to lane lane_of_code(index).
//
// swap_lanes<DISTANCE>() exchanges lane i with lane i ^ DISTANCE.
#if defined(__ARM_FEATURE_DOTPROD) && !defined(DSPARK_EMULATE)

constexpr int CODES_A_LANE = 4;
constexpr int KEY_OFFSET   = 0;
constexpr int VALUE_OFFSET = 128;

DSPARK_INLINE ints add_key_dots(ints sum, ints keys, int32_t query) {
    const int8x8_t four = vreinterpret_s8_s32(vdup_n_s32(query));
    return { vdotq_lane_s32(sum.low, vreinterpretq_s8_s32(keys.low), four, 0),
             vdotq_lane_s32(sum.high, vreinterpretq_s8_s32(keys.high), four, 0) };
}

DSPARK_INLINE ints add_value_dots(ints sum, ints values, int32_t weights) {
    const auto dot = [four = vreinterpret_u8_s32(vdup_n_s32(weights))](int32x4_t before, int32x4_t codes) {
        return vreinterpretq_s32_u32(
            vdotq_lane_u32(vreinterpretq_u32_s32(before), vreinterpretq_u8_s32(codes), four, 0));
    };
    return { dot(sum.low, values.low), dot(sum.high, values.high) };
}

template <typename Put> DSPARK_INLINE void interleave_codes(const char * const * rows, size_t offset, Put put) {
    DSPARK_UNROLL
    for (int half = 0; half < 2; ++half) {
        const auto codes = [&](int row) {
            return veorq_u8(vld1q_u8(reinterpret_cast<const uint8_t *>(rows[row] + offset + 16 * half)),
                            vdupq_n_u8(VALUE_OFFSET));
        };
        const uint8x16x2_t even = vzipq_u8(codes(0), codes(2)), odd = vzipq_u8(codes(1), codes(3));
        DSPARK_UNROLL
        for (int i = 0; i < 2; ++i) {
            put(2 * half + i, vzipq_u8(even.val[i], odd.val[i]));
        }
    }
}

constexpr int lane_of_code(int index) {
    return index;
}

template <int DISTANCE> DSPARK_INLINE floats swap_lanes(floats v) {
    if constexpr (DISTANCE == 1) {
        return { vrev64q_f32(v.low), vrev64q_f32(v.high) };
    } else if constexpr (DISTANCE == 2) {
        return { vextq_f32(v.low, v.low, 2), vextq_f32(v.high, v.high, 2) };
    } else {
        return { v.high, v.low };
    }
}

DSPARK_INLINE uint16_t float_to_half(float value) {
    return vget_lane_u16(vreinterpret_u16_f16(vcvt_f16_f32(vdupq_n_f32(value))), 0);
}

#else

constexpr int KEY_OFFSET   = 128;
constexpr int VALUE_OFFSET = 0;

#    ifdef DSPARK_VNNI

constexpr int CODES_A_LANE = 4;

DSPARK_INLINE ints add_key_dots(ints sum, ints keys, int32_t query) {
    return DSPARK_DOT(dpbusd)(sum, keys, splat32(query));
}

DSPARK_INLINE ints add_value_dots(ints sum, ints values, int32_t weights) {
    return DSPARK_DOT(dpbusd)(sum, splat32(weights), values);
}

template <typename Put> DSPARK_INLINE void interleave_codes(const char * const * rows, size_t offset, Put put) {
    const __m256i a = load256(rows[0] + offset), b = load256(rows[1] + offset);
    const __m256i c = load256(rows[2] + offset), d = load256(rows[3] + offset);
    const __m256i low_ab = _mm256_unpacklo_epi8(a, b), high_ab = _mm256_unpackhi_epi8(a, b);
    const __m256i low_cd = _mm256_unpacklo_epi8(c, d), high_cd = _mm256_unpackhi_epi8(c, d);
    put(0, _mm256_unpacklo_epi16(low_ab, low_cd));
    put(1, _mm256_unpackhi_epi16(low_ab, low_cd));
    put(2, _mm256_unpacklo_epi16(high_ab, high_cd));
    put(3, _mm256_unpackhi_epi16(high_ab, high_cd));
}

constexpr int lane_of_code(int index) {
    return index / 32 * 32 + index % 16 / 4 * 8 + index % 32 / 16 * 4 + index % 4;
}

#    else

// Without VNNI, products of whole bytes saturate unless each is widened at once, and then they cost as much as
// products of 16-bit words. So the codes become words, two to a lane, and queries and weights keep 16 bits.
constexpr int CODES_A_LANE = 2;

DSPARK_INLINE ints add_key_dots(ints sum, ints keys, int32_t query) {
    return add_word_dots(sum, keys, query);
}

DSPARK_INLINE ints add_value_dots(ints sum, ints values, int32_t weights) {
    return add_word_dots(sum, values, weights);
}

template <typename Put> DSPARK_INLINE void interleave_codes(const char * const * rows, size_t offset, Put put) {
    DSPARK_UNROLL
    for (int half = 0; half < 2; ++half) {
        const __m128i a = load128(rows[0] + offset + 16 * half), b = load128(rows[1] + offset + 16 * half);
        put(2 * half, _mm256_cvtepi8_epi16(_mm_unpacklo_epi8(a, b)));
        put(2 * half + 1, _mm256_cvtepi8_epi16(_mm_unpackhi_epi8(a, b)));
    }
}

constexpr int lane_of_code(int index) {
    return index;
}

#    endif

template <int DISTANCE> DSPARK_INLINE floats swap_lanes(floats v) {
    if constexpr (DISTANCE <= 2) {
        return DSPARK_OP(shuffle_ps)(v, v, (DISTANCE == 1 ? 0xb1 : 0x4e));
    } else {
#    ifdef DSPARK_AVX512
        return _mm512_shuffle_f32x4(v, v, (DISTANCE == 4 ? 0xb1 : 0x4e));
#    else
        return _mm256_permute2f128_ps(v, v, 1);
#    endif
    }
}

DSPARK_INLINE uint16_t float_to_half(float value) {
    return _mm_cvtsi128_si32(_mm_cvtps_ph(_mm_set1_ps(value), 0));
}

#endif

DSPARK_INLINE float fold_sum(floats v) {
    return sum8(half_of(HALVES == 1 ? v : add(v, swap_lanes<8>(v)), 0));
}

DSPARK_INLINE float fold_max(floats v) {
    return max8(half_of(HALVES == 1 ? v : max(v, swap_lanes<8>(v)), 0));
}

// Added to a small float, it leaves the nearest integer in the low bits.
constexpr float ROUNDER = 0x1.8p23f;

// Turns each x <= 0 into 2^x, to about 4e-6. Exactly 0 below -31.5, so that no later product is denormal, which is slow.
// The vectors go through the series side by side, as one alone would wait for its own results.
template <int COUNT> DSPARK_INLINE void exp2_negative(floats (&x)[COUNT]) {
    constexpr float UNBIAS = 0x1p95f;  // a float's exponent is biased by 127, not 32

    floats shifted[COUNT], series[COUNT];
    DSPARK_UNROLL
    for (int i = 0; i < COUNT; ++i) {
        x[i]       = max(splat(-32.0f), x[i]);
        shifted[i] = add(x[i], splat(ROUNDER + 32.0f));
        series[i]  = splat(UNBIAS * 0.00958285f);
        pin(shifted[i]);
    }
    DSPARK_UNROLL
    for (int i = 0; i < COUNT; ++i) {
        x[i] = sub(x[i], sub(shifted[i], splat(ROUNDER + 32.0f)));
        pin(x[i]);
    }
    DSPARK_UNROLL
    for (float term : { 0.05590643f, 0.24024099f, 0.69312419f, 1.0f }) {
        DSPARK_UNROLL
        for (int i = 0; i < COUNT; ++i) {
            series[i] = fma(series[i], x[i], splat(UNBIAS * term));
            pin(series[i]);
        }
    }
    DSPARK_UNROLL
    for (int i = 0; i < COUNT; ++i) {
        x[i] = mul(series[i], as_floats(shift_left(as_ints(shifted[i]), 23)));
    }
}

}  // namespace dspark::simd
