// The vector operations for AVX-512 VNNI, AVX-VNNI and AVX2. Included by simd.h.
#pragma once

#ifdef DSPARK_EMULATE
#    include DSPARK_EMULATE
#else
#    include <immintrin.h>
#    if defined(__AVX512VNNI__) && defined(__AVX512BW__) && defined(__AVX512DQ__)
#        define DSPARK_AVX512_VNNI
#    elif defined(__AVXVNNI__)
#        define DSPARK_AVX_VNNI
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
#ifdef DSPARK_AVX512_VNNI

#    define DSPARK_OP(name)   _mm512_##name
#    define DSPARK_BITS(name) _mm512_##name##_si512

using ints   = __m512i;
using floats = __m512;

constexpr const char * VARIANT = "avx512-vnni";
constexpr int          HALVES  = 2;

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

#else

#    define DSPARK_OP(name)   _mm256_##name
#    define DSPARK_BITS(name) _mm256_##name##_si256

using ints   = __m256i;
using floats = __m256;

#    ifdef DSPARK_AVX_VNNI
constexpr const char * VARIANT = "avx-vnni";
#    else
constexpr const char * VARIANT = "avx2";
#    endif
constexpr int HALVES = 1;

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

// The F16 in the low half of each lane, whose high half is 0.
DSPARK_INLINE floats widen_words(ints v) {
    return widen_halves([&](int h) {
        const __m256i words = _mm256_castps_si256(half_of(as_floats(v), h));
        return _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    });
}

// Lane r is the sum of half r % HALVES of vector(r / HALVES).
template <typename Vector> DSPARK_INLINE floats sum_halves(Vector vector) {
    return as_floats(from_halves([&](int h) {
        const auto row = [&](int r) {
            return half_of(vector((8 * h + r) / HALVES), r % HALVES);
        };
        const __m256 low  = _mm256_hadd_ps(_mm256_hadd_ps(row(0), row(1)), _mm256_hadd_ps(row(2), row(3)));
        const __m256 high = _mm256_hadd_ps(_mm256_hadd_ps(row(4), row(5)), _mm256_hadd_ps(row(6), row(7)));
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

#if defined(DSPARK_AVX512_VNNI) || defined(DSPARK_AVX_VNNI)

constexpr bool SIGNED_BYTES = false;  // 8-bit codes are made unsigned, like the shorter ones

// For each token, calls finish(token, sums). A 32-bit lane of `sums` is that of start(token), plus the lane's 32
// products of the bytes of codes[step] and input(token, step).
template <int BITS, int TOKENS, typename Start, typename Input, typename Finish>
DSPARK_INLINE void for_each_dot(const ints * codes, Start start, Input input, Finish finish) {
    ints sums[TOKENS];
    DSPARK_UNROLL
    for (int step = 0; step < 8; ++step) {
        DSPARK_UNROLL
        for (int token = 0; token < TOKENS; ++token) {
            const ints sum = step == 0 ? start(token) : sums[token];
#    ifdef DSPARK_AVX_VNNI
            sums[token] = _mm256_dpbusd_avx_epi32(sum, codes[step], input(token, step));
#    else
            sums[token] = _mm512_dpbusd_epi32(sum, codes[step], input(token, step));
#    endif
        }
    }
    DSPARK_UNROLL
    for (int token = 0; token < TOKENS; ++token) {
        finish(token, sums[token]);
    }
}

#else

constexpr bool SIGNED_BYTES = true;  // unsigned 8-bit codes would saturate vpmaddubsw

template <int BITS, int TOKENS, typename Start, typename Input, typename Finish>
DSPARK_INLINE void for_each_dot(const ints * codes, Start start, Input input, Finish finish) {
    constexpr int RUN = BITS == 8 ? 1 : 8 >> (BITS - 4);  // steps whose products fit 16 bits together

    const auto products = [&](int token, int step) {
        if constexpr (BITS == 8) {
            return _mm256_maddubs_epi16(_mm256_abs_epi8(codes[step]),
                                        _mm256_sign_epi8(input(token, step), codes[step]));
        } else {
            return _mm256_maddubs_epi16(codes[step], input(token, step));
        }
    };

    DSPARK_UNROLL
    for (int token = 0; token < TOKENS; ++token) {
        ints sum = start(token);
        DSPARK_UNROLL
        for (int first = 0; first < 8; first += RUN) {
            ints narrow = products(token, first);
            DSPARK_UNROLL
            for (int step = first + 1; step < first + RUN; ++step) {
                narrow = _mm256_add_epi16(narrow, products(token, step));
                pin(narrow);
            }
            sum = _mm256_add_epi32(sum, _mm256_madd_epi16(narrow, _mm256_set1_epi16(1)));
            pin(sum);
        }
        finish(token, sum);
    }
}

#endif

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

// 16 F16 values from each of 8 rows. Value i of them all goes to out[i * stride], as 8 floats.
DSPARK_INLINE void transpose_halves(const char * const * rows, size_t offset, float * out, int stride) {
    __m256i pairs[8];
    DSPARK_UNROLL
    for (int k = 0; k < 8; k += 2) {
        const __m256i even = load256(rows[k] + offset);
        const __m256i odd  = load256(rows[k + 1] + offset);
        pairs[k]           = _mm256_unpacklo_epi16(even, odd);
        pairs[k + 1]       = _mm256_unpackhi_epi16(even, odd);
    }
    const auto put = [&](int element, __m256i halves) {
        float * to = out + element * stride;
        _mm256_storeu_ps(to, _mm256_cvtph_ps(_mm256_castsi256_si128(halves)));
        _mm256_storeu_ps(to + 8 * stride, _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)));
    };
    const auto put_two = [&](int element, __m256i rows_0_to_3, __m256i rows_4_to_7) {
        put(element, _mm256_unpacklo_epi64(rows_0_to_3, rows_4_to_7));
        put(element + 1, _mm256_unpackhi_epi64(rows_0_to_3, rows_4_to_7));
    };
    DSPARK_UNROLL
    for (int k = 0; k < 2; ++k) {
        put_two(4 * k, _mm256_unpacklo_epi32(pairs[k], pairs[k + 2]),
                _mm256_unpacklo_epi32(pairs[k + 4], pairs[k + 6]));
        put_two(4 * k + 2, _mm256_unpackhi_epi32(pairs[k], pairs[k + 2]),
                _mm256_unpackhi_epi32(pairs[k + 4], pairs[k + 6]));
    }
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
