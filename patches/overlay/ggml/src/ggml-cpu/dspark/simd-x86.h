// The vector operations for AVX2 and AVX-512, each with and without VNNI. Included by simd.h.
#pragma once

#ifdef DSPARK_EMULATE
#    include DSPARK_EMULATE
#else
#    include <immintrin.h>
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

DSPARK_INLINE __m256i join128(const void * low, const void * high) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(load128(low)), load128(high), 1);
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

// The F16 at `offset` in each of 8 rows.
DSPARK_INLINE __m128i gather_halves(const char * const * rows, size_t offset) {
    const auto at = [&](int row) {
        return read<int16_t>(rows[row] + offset);
    };
    return _mm_setr_epi16(at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7));
}

// Two F16 values, each four times.
DSPARK_INLINE __m128i repeat_halves(const void * p) {
    const __m128i to_lanes = _mm_setr_epi8(0, 1, 0, 1, 0, 1, 0, 1, 2, 3, 2, 3, 2, 3, 2, 3);
    return _mm_shuffle_epi8(_mm_cvtsi32_si128(read<int32_t>(p)), to_lanes);
}

// A vector is one or two 256-bit halves. Where weights are loaded, each half holds another row.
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
constexpr int HALVES    = 2;
constexpr int TILE_ROWS = 2;  // vectors of weights in a register tile of 8 tokens

DSPARK_INLINE ints join(__m256i low, __m256i high) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

template <typename Half> DSPARK_INLINE ints from_halves(Half half) {
    return join(half(0), half(1));
}

DSPARK_INLINE ints repeat256(const void * p) {
    return _mm512_broadcast_i64x4(load256(p));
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
constexpr int HALVES    = 1;
constexpr int TILE_ROWS = 1;

template <typename Half> DSPARK_INLINE ints from_halves(Half half) {
    return half(0);
}

DSPARK_INLINE ints repeat256(const void * p) {
    return load256(p);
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

// Scale times zero point, for the 8 groups of 4 blocks. end(half, block) is where a W4 or W6 block ends.
template <typename End> DSPARK_INLINE floats group_offsets(End end) {
    return as_floats(from_halves([&](int h) {
        const auto tail = [&](int block) {
            return _mm_loadl_epi64(reinterpret_cast<const __m128i *>(end(h, block) - 8));
        };
        const __m128i order  = _mm_setr_epi8(2, 3, 4, 5, 10, 11, 12, 13, 6, 7, 14, 15, 0, 0, 0, 0);
        const __m128i first  = _mm_shuffle_epi8(_mm_unpacklo_epi64(tail(0), tail(1)), order);
        const __m128i second = _mm_shuffle_epi8(_mm_unpacklo_epi64(tail(2), tail(3)), order);
        const __m256  zeros  = _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_unpackhi_epi32(first, second)));
        return _mm256_castps_si256(_mm256_mul_ps(_mm256_cvtph_ps(_mm_unpacklo_epi64(first, second)), zeros));
    }));
}

// Lane r is the sum of half r % HALVES of vector(r / HALVES).
template <typename Vector> DSPARK_INLINE floats sum_halves(Vector vector) {
    return as_floats(from_halves([&](int h) {
        const auto row = [&](int r) {
            return half_of(vector((8 * h + r) / HALVES), r % HALVES);
        };
        const auto pairs = [](__m256 a, __m256 b) {  // what vhaddps gives, which is slow on AMD's cores
            return _mm256_add_ps(_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xdd));
        };
        const __m256 low  = pairs(pairs(row(0), row(1)), pairs(row(2), row(3)));
        const __m256 high = pairs(pairs(row(4), row(5)), pairs(row(6), row(7)));
        return _mm256_castps_si256(
            _mm256_add_ps(_mm256_blend_ps(low, high, 0xf0), _mm256_permute2f128_ps(low, high, 0x21)));
    }));
}

// Makes the compiler compute `v` here. Left alone, it reorders long sums until they no longer fit the registers.
template <typename Vector> DSPARK_INLINE void pin([[maybe_unused]] Vector & v) {
#if !defined(DSPARK_EMULATE) && (defined(__GNUC__) || defined(__clang__))
    asm volatile("" : "+v"(v));
#endif
}

// byte_dot<BITS> sums products of codes and signed bytes, four to a lane and step. add() takes STEPS steps at a time,
// from `first` on, and total() turns the sum of 8 steps into 32-bit lanes.
//
// add_word_dots() adds to each lane its pair of 16-bit values, as word_columns() left it, times one other pair.
#ifdef DSPARK_VNNI

constexpr bool SIGNED_BYTES = false;  // 8-bit codes are made unsigned, like the shorter ones

template <int BITS> struct byte_dot {
    static constexpr int STEPS = 1;

    static DSPARK_INLINE ints add(ints sum, int first, const ints * codes, const ints * inputs) {
        return DSPARK_DOT(dpbusd)(first == 0 ? splat32(0) : sum, codes[0], inputs[0]);
    }

    static DSPARK_INLINE ints total(ints sum) { return sum; }
};

DSPARK_INLINE ints add_word_dots(ints sum, ints columns, int32_t pair) {
    return DSPARK_DOT(dpwssd)(sum, columns, splat32(pair));
}

#else

constexpr bool SIGNED_BYTES = true;  // unsigned 8-bit codes would saturate vpmaddubsw

template <int BITS> struct byte_dot {
    // Products are summed in 16 bits for as long as they fit, which for 4-bit codes is all 8 steps.
    static constexpr int STEPS = BITS == 5 || BITS == 6 ? 2 : 1;

    static DSPARK_INLINE ints widen(ints words) { return DSPARK_OP(madd_epi16)(words, DSPARK_OP(set1_epi16)(1)); }

    static DSPARK_INLINE ints add(ints sum, int first, const ints * codes, const ints * inputs) {
        ints words = BITS == 8 ?
                         DSPARK_OP(maddubs_epi16)(DSPARK_OP(abs_epi8)(codes[0]), with_signs(inputs[0], codes[0])) :
                         DSPARK_OP(maddubs_epi16)(codes[0], inputs[0]);
        if constexpr (STEPS == 2) {
            words = DSPARK_OP(add_epi16)(words, DSPARK_OP(maddubs_epi16)(codes[1], inputs[1]));
        }
        if constexpr (BITS == 4) {
            return first == 0 ? words : DSPARK_OP(add_epi16)(sum, words);
        } else {
            return first == 0 ? widen(words) : add32(sum, widen(words));
        }
    }

    static DSPARK_INLINE ints total(ints sum) { return BITS == 4 ? widen(sum) : sum; }
};

DSPARK_INLINE ints add_word_dots(ints sum, ints columns, int32_t pair) {
    return add32(sum, DSPARK_OP(madd_epi16)(columns, splat32(pair)));
}

#endif

DSPARK_INLINE ints word_columns(ints pairs) {
    return pairs;
}

// 16 bytes from each of LANES rows, as 4 vectors: lane r of out[i] holds bytes 4*i to 4*i + 3 of row r.
DSPARK_INLINE void transpose_words(const char * const * rows, size_t offset, ints * out) {
    ints in[4];
    DSPARK_UNROLL
    for (int i = 0; i < 4; ++i) {
        in[i] = from_halves([&](int h) { return join128(rows[8 * h + i] + offset, rows[8 * h + i + 4] + offset); });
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

DSPARK_INLINE quantized32 quantize32(const float * values) {
    __m256 x[4];
    __m256 peak = _mm256_setzero_ps();
    for (int i = 0; i < 4; ++i) {
        x[i] = _mm256_loadu_ps(values + 8 * i);
        peak = _mm256_max_ps(peak, _mm256_andnot_ps(_mm256_set1_ps(-0.0f), x[i]));
    }
    const float  top     = max8(peak);
    const __m256 inverse = _mm256_set1_ps(top > 1e-30f ? 127.0f / top : 0.0f);

    __m256i q[4];
    for (int i = 0; i < 4; ++i) {
        q[i] = _mm256_cvtps_epi32(_mm256_mul_ps(x[i], inverse));
    }
    const __m256i sums  = _mm256_add_epi32(_mm256_add_epi32(q[0], q[1]), _mm256_add_epi32(q[2], q[3]));
    const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(q[0], q[1]), _mm256_packs_epi32(q[2], q[3]));

    quantized32 out = { {}, top / 127.0f, static_cast<int32_t>(sum8(_mm256_cvtepi32_ps(sums))) };
    _mm256_storeu_si256(reinterpret_cast<__m256i *>(out.codes),
                        _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
    return out;
}

}  // namespace dspark::simd
