// The vector operations for AVX2 and AVX-512, each with and without VNNI. Included by simd.h.
#pragma once

#ifdef DSPARK_EMULATE
#    include DSPARK_EMULATE
#else
#    if defined(__GNUC__) && !defined(__clang__)  // GCC 12 warns of its own AVX-512 intrinsics, at every use
#        pragma GCC diagnostic push
#        pragma GCC diagnostic ignored "-Wuninitialized"
#        pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#        include <immintrin.h>
#        pragma GCC diagnostic pop
#    else
#        include <immintrin.h>
#    endif
#    if defined(__AVX512BW__) && defined(__AVX512DQ__)
#        define DSPARK_AVX512
#        ifdef __AVX512VNNI__
#            define DSPARK_VNNI
#        endif
#    elif defined(__AVXVNNI__)
#        define DSPARK_VNNI
#    endif
#endif

namespace dspark::simd {

DSPARK_INLINE __m128i load128(const void * p) {
    return _mm_loadu_si128(static_cast<const __m128i *>(p));
}

DSPARK_INLINE __m256i load256(const void * p) {
    return _mm256_loadu_si256(static_cast<const __m256i *>(p));
}

DSPARK_INLINE void prefetch(const char * p) {
    _mm_prefetch(p, _MM_HINT_T1);
}

DSPARK_INLINE float half_to_float(uint16_t half) {
    return _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(half)));
}

DSPARK_INLINE float sum8(__m256 v) {
    __m128 x = _mm_add_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    x        = _mm_add_ps(x, _mm_movehl_ps(x, x));
    return _mm_cvtss_f32(_mm_add_ss(x, _mm_movehdup_ps(x)));
}

DSPARK_INLINE float max8(__m256 v) {
    __m128 x = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    x        = _mm_max_ps(x, _mm_movehl_ps(x, x));
    return _mm_cvtss_f32(_mm_max_ss(x, _mm_movehdup_ps(x)));
}

// A vector is one or two 256-bit halves.
#ifdef DSPARK_AVX512

#    define DSPARK_OP(name)   _mm512_##name
#    define DSPARK_BITS(name) _mm512_##name##_si512
#    define DSPARK_DOT(name)  _mm512_##name##_epi32

using ints   = __m512i;
using floats = __m512;

#    ifdef DSPARK_VNNI
constexpr const char * VARIANT = "avx512-vnni";
#    else
constexpr const char * VARIANT = "avx512";
#    endif
constexpr int HALVES = 2;

DSPARK_INLINE ints join(__m256i low, __m256i high) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

template <typename Half> DSPARK_INLINE ints from_halves(Half half) {
    return join(half(0), half(1));
}

DSPARK_INLINE floats as_floats(ints v) {
    return _mm512_castsi512_ps(v);
}

DSPARK_INLINE __m256 half_of(floats v, int half) {
    return half ? _mm256_castsi256_ps(_mm512_extracti64x4_epi64(_mm512_castps_si512(v), 1)) : _mm512_castps512_ps256(v);
}

// The bytes of `v`, negated where those of `signs` are negative.
DSPARK_INLINE ints with_signs(ints v, ints signs) {
    return _mm512_mask_sub_epi8(v, _mm512_movepi8_mask(signs), _mm512_setzero_si512(), v);
}

// The low 16 bits of each lane of `first`, below those of `second`.
DSPARK_INLINE ints pair_words(ints first, ints second) {
    return _mm512_mask_blend_epi16(0xaaaaaaaa, first, _mm512_slli_epi32(second, 16));
}

#else

#    define DSPARK_OP(name)   _mm256_##name
#    define DSPARK_BITS(name) _mm256_##name##_si256
#    define DSPARK_DOT(name)  _mm256_##name##_avx_epi32

using ints   = __m256i;
using floats = __m256;

#    ifdef DSPARK_VNNI
constexpr const char * VARIANT = "avx-vnni";
#    else
constexpr const char * VARIANT = "avx2";
#    endif
constexpr int HALVES = 1;

template <typename Half> DSPARK_INLINE ints from_halves(Half half) {
    return half(0);
}

DSPARK_INLINE floats as_floats(ints v) {
    return _mm256_castsi256_ps(v);
}

DSPARK_INLINE __m256 half_of(floats v, int) {
    return v;
}

DSPARK_INLINE ints with_signs(ints v, ints signs) {
    return _mm256_sign_epi8(v, signs);
}

DSPARK_INLINE ints pair_words(ints first, ints second) {
    return _mm256_blend_epi16(first, _mm256_slli_epi32(second, 16), 0xaa);
}

#endif

constexpr int LANES = 8 * HALVES;

// clang-format off
DSPARK_INLINE floats load(const float * p)             { return DSPARK_OP(loadu_ps)(p); }
DSPARK_INLINE void   store(float * p, floats v)        { DSPARK_OP(storeu_ps)(p, v); }
DSPARK_INLINE floats splat(float x)                    { return DSPARK_OP(set1_ps)(x); }
DSPARK_INLINE floats add(floats a, floats b)           { return DSPARK_OP(add_ps)(a, b); }
DSPARK_INLINE floats sub(floats a, floats b)           { return DSPARK_OP(sub_ps)(a, b); }
DSPARK_INLINE floats mul(floats a, floats b)           { return DSPARK_OP(mul_ps)(a, b); }
DSPARK_INLINE floats max(floats a, floats b)           { return DSPARK_OP(max_ps)(a, b); }
DSPARK_INLINE floats fma(floats a, floats b, floats c) { return DSPARK_OP(fmadd_ps)(a, b, c); }
DSPARK_INLINE floats to_floats(ints v)                 { return DSPARK_OP(cvtepi32_ps)(v); }
DSPARK_INLINE ints   splat32(int32_t x)                { return DSPARK_OP(set1_epi32)(x); }
DSPARK_INLINE ints   splat8(int8_t x)                  { return DSPARK_OP(set1_epi8)(x); }
DSPARK_INLINE ints   as_ints(floats v)                 { return DSPARK_BITS(castps)(v); }
DSPARK_INLINE ints   add32(ints a, ints b)             { return DSPARK_OP(add_epi32)(a, b); }
DSPARK_INLINE ints   mul32(ints a, ints b)             { return DSPARK_OP(mullo_epi32)(a, b); }
DSPARK_INLINE ints   bit_and(ints a, ints b)           { return DSPARK_BITS(and)(a, b); }
DSPARK_INLINE ints   bit_or(ints a, ints b)            { return DSPARK_BITS(or)(a, b); }
DSPARK_INLINE ints   bit_xor(ints a, ints b)           { return DSPARK_BITS(xor)(a, b); }
DSPARK_INLINE ints   shift_left(ints v, int bits)      { return DSPARK_OP(slli_epi32)(v, bits); }
DSPARK_INLINE ints   shift_right(ints v, int bits)     { return DSPARK_OP(srli_epi32)(v, bits); }

// clang-format on

// F16 values, 8 from each call of `half`.
template <typename Half> DSPARK_INLINE floats widen_halves(Half half) {
    return as_floats(from_halves([&](int h) { return _mm256_castps_si256(_mm256_cvtph_ps(half(h))); }));
}

// LANES signed bytes.
DSPARK_INLINE floats widen_bytes(const char * p) {
    return to_floats(from_halves(
        [&](int h) { return _mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i *>(p + 8 * h))); }));
}

// Makes the compiler compute `v` here. Left alone, it reorders long sums until they no longer fit the registers.
template <typename Vector> DSPARK_INLINE void pin([[maybe_unused]] Vector & v) {
#if !defined(DSPARK_EMULATE) && (defined(__GNUC__) || defined(__clang__))
    asm volatile("" : "+v"(v));
#endif
}

// add_word_dots() adds to each lane its pair of 16-bit values, as word_columns() left it, times one other pair.
#ifdef DSPARK_VNNI

DSPARK_INLINE ints add_word_dots(ints sum, ints columns, int32_t pair) {
    return DSPARK_DOT(dpwssd)(sum, columns, splat32(pair));
}

#else

DSPARK_INLINE ints add_word_dots(ints sum, ints columns, int32_t pair) {
    return add32(sum, DSPARK_OP(madd_epi16)(columns, splat32(pair)));
}

#endif

DSPARK_INLINE ints word_columns(ints pairs) {
    return pairs;
}

// 16 bytes from each of LANES rows, as 4 vectors: lane r of out[i] holds bytes 4*i to 4*i + 3 from row(r) on.
// It asks for each row once, in order.
template <typename Row> DSPARK_INLINE void transpose_words(Row row, ints * out) {
    ints in[4];
    DSPARK_UNROLL
    for (int r = 0; r < LANES; ++r) {
        const __m128i bytes = load128(row(r));
        ints &        v     = in[r % 4];
#ifdef DSPARK_AVX512
        v = r < 4  ? _mm512_castsi128_si512(bytes) :
            r < 8  ? _mm512_inserti32x4(v, bytes, 1) :
            r < 12 ? _mm512_inserti32x4(v, bytes, 2) :
                     _mm512_inserti32x4(v, bytes, 3);
#else
        v = r < 4 ? _mm256_castsi128_si256(bytes) : _mm256_inserti128_si256(v, bytes, 1);
#endif
    }
    const ints low01  = DSPARK_OP(unpacklo_epi32)(in[0], in[1]);
    const ints low23  = DSPARK_OP(unpacklo_epi32)(in[2], in[3]);
    const ints high01 = DSPARK_OP(unpackhi_epi32)(in[0], in[1]);
    const ints high23 = DSPARK_OP(unpackhi_epi32)(in[2], in[3]);

    out[0] = DSPARK_OP(unpacklo_epi64)(low01, low23);
    out[1] = DSPARK_OP(unpackhi_epi64)(low01, low23);
    out[2] = DSPARK_OP(unpacklo_epi64)(high01, high23);
    out[3] = DSPARK_OP(unpackhi_epi64)(high01, high23);
}

}  // namespace dspark::simd
