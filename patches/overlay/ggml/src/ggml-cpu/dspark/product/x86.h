// What the products need of AVX2 and AVX-512, each with and without VNNI. Included by lanes.h.
#pragma once

// GCC copies registers around each of these intrinsics and never broadcasts within one, which costs a tenth of the speed.
#if defined(__GNUC__) && !defined(__clang__) && !defined(DSPARK_EMULATE)
#    define DSPARK_ASSEMBLY
#endif

namespace dspark::lanes {

#ifdef DSPARK_VNNI
constexpr bool SIGNED_BYTES = false;  // 8-bit codes are made unsigned, like the shorter ones
#else
constexpr bool SIGNED_BYTES = true;  // unsigned 8-bit codes would saturate vpmaddubsw
#endif

// The next 16 bytes of each row, as 4 vectors: lane r of out[i] holds bytes 4*i to 4*i + 3 of row r.
DSPARK_INLINE void load_panel(const panel & rows, ints * out) {
    // one pointer walks down the rows; the compiler would keep one for each, and run out of registers
    const char * quad  = rows.first;
    const size_t three = opaque(3 * rows.stride);
    transpose_words(
        [&](int row) {
            if (row % 4 == 0) {
                quad = opaque(row == 0 ? quad : quad + 4 * rows.stride);
            }
            return quad + (row % 4 == 3 ? three : row % 4 * rows.stride);
        },
        out);
}

// load_panel(), in the order that for_each_dot() takes. Only operations on single bytes may follow.
DSPARK_INLINE void load_codes(const panel & rows, ints * out) {
    load_panel(rows, out);
}

// One step in that order, from steps in the order of load_panel().
template <typename Steps> DSPARK_INLINE ints as_codes(Steps steps, int step) {
    return steps(step);
}

// Where one step of a token's codes belongs, among the inputs of a run.
DSPARK_INLINE int8_t * place_of_step(run_input * x, int token, int /* n_tokens */, int step) {
    return x[token].codes + 4 * step;
}

// The F16 in the low half of each lane.
DSPARK_INLINE floats low_halves(ints v) {
#if defined(DSPARK_AVX512) && !defined(DSPARK_EMULATE)
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(v));
#else
    const floats low = as_floats(bit_and(v, splat32(0xffff)));
    return widen_halves([&](int h) {
        const __m256i half = _mm256_castps_si256(half_of(low, h));
        return _mm_packus_epi32(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1));
    });
#endif
}

DSPARK_INLINE ints high_nibbles(ints v) {
    return bit_and(shift_right(v, 4), splat8(15));
}

// The entries of a table of 16 signed bytes, plus 128 unless SIGNED_BYTES.
DSPARK_INLINE ints look_up(const int8_t * table, ints indices) {
    const ints tables = from_halves([&](int) { return _mm256_broadcastsi128_si256(load128(table)); });
    return DSPARK_OP(shuffle_epi8)(SIGNED_BYTES ? tables : bit_xor(tables, splat8(-128)), indices);
}

// Rounds 4 times 8 values, which lie `stride` apart.
DSPARK_INLINE rounded_run round_run(const float * values, int stride) {
    __m256 x[4];
    __m256 peak = _mm256_setzero_ps();
    for (int i = 0; i < 4; ++i) {
        x[i] = _mm256_loadu_ps(values + stride * i);
        peak = _mm256_max_ps(peak, _mm256_andnot_ps(_mm256_set1_ps(-0.0f), x[i]));
    }
    const float  top     = max8(peak);
    const __m256 inverse = _mm256_set1_ps(top > 1e-30f ? 127.0f / top : 0.0f);

    __m256i q[4];
    for (int i = 0; i < 4; ++i) {
        q[i] = _mm256_cvtps_epi32(_mm256_mul_ps(x[i], inverse));
    }
    const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(q[0], q[1]), _mm256_packs_epi32(q[2], q[3]));
    const __m256i pairs = _mm256_hadd_epi32(_mm256_add_epi32(q[0], q[1]), _mm256_add_epi32(q[2], q[3]));
    const __m128i fours = _mm_add_epi32(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1));
    const __m128i sums  = _mm_hadd_epi32(fours, fours);

    rounded_run out = {
        {},
        top / 127.0f, { _mm_cvtsi128_si32(sums), _mm_extract_epi32(sums, 1) }
    };
    _mm256_storeu_si256(reinterpret_cast<__m256i *>(out.codes),
                        _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
    return out;
}

using step_bytes = int8_t[4];

// for_each_dot() calls finish(token, dots) for each token. A lane of `dots` sums the products of that row's codes and
// the token's, over N steps from FIRST on, and start(token, sum) adds what it starts from.
#ifdef DSPARK_VNNI

DSPARK_INLINE ints add_dots(ints sum, ints codes, const int8_t * inputs) {
#    if defined(DSPARK_ASSEMBLY) && defined(DSPARK_AVX512)
    asm volatile("vpdpbusd %2%{1to16%}, %1, %0"
                 : "+v"(sum)
                 : "v"(codes), "m"(*reinterpret_cast<const step_bytes *>(inputs)));
#    elif defined(DSPARK_ASSEMBLY)
    asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(splat32(read<int32_t>(inputs))));
#    else
    sum = DSPARK_DOT(dpbusd)(sum, codes, splat32(read<int32_t>(inputs)));
    pin(sum);
#    endif
    return sum;
}

template <int BITS, int TOKENS, int FIRST, int N, typename Codes, typename Start, typename Finish>
DSPARK_INLINE void for_each_dot(Codes codes, const run_input * x, Start start, Finish finish) {
    ints sums[TOKENS];
    DSPARK_UNROLL
    for (int token = 0; token < TOKENS; ++token) {
        sums[token] = start(token, splat32(0));
    }
    DSPARK_UNROLL
    for (int step = FIRST; step < FIRST + N; ++step) {
        const ints weights = codes(step);
        DSPARK_UNROLL
        for (int token = 0; token < TOKENS; ++token) {
            sums[token] = add_dots(sums[token], weights, x[token].codes + 4 * step);
        }
    }
    DSPARK_UNROLL
    for (int token = 0; token < TOKENS; ++token) {
        finish(token, sums[token]);
    }
}

#else

DSPARK_INLINE ints add16(ints sum, ints words) {
#    ifdef DSPARK_ASSEMBLY
    asm volatile("vpaddw %1, %0, %0" : "+v"(sum) : "v"(words));
#    else
    sum = DSPARK_OP(add_epi16)(sum, words);
    pin(sum);
#    endif
    return sum;
}

DSPARK_INLINE ints add_word_pairs(ints words) {
    return DSPARK_OP(madd_epi16)(words, DSPARK_OP(set1_epi16)(1));
}

// Calls finish(token, dots) with the sum of codes(step) times inputs(token, step) over N steps, for AT_ONCE
// tokens at a time.
template <int BITS, int TOKENS, int N, int AT_ONCE, typename Codes, typename Inputs, typename Finish>
DSPARK_INLINE void for_each_narrow_dot(Codes codes, Inputs inputs, Finish finish) {
    constexpr int NARROW = BITS == 8 ? 1 : 128 >> BITS;  // steps whose sum fits in 16 bits
    constexpr int PASS   = NARROW < N ? NARROW : 1;      // so that no token needs a narrow and a wide sum for long

    ints weights[N];
    DSPARK_UNROLL
    for (int first = 0; first < TOKENS; first += AT_ONCE) {
        const int count = TOKENS - first < AT_ONCE ? TOKENS - first : AT_ONCE;
        ints      words[AT_ONCE], sums[AT_ONCE];
        DSPARK_UNROLL
        for (int begin = 0; begin < N; begin += PASS) {
            DSPARK_UNROLL
            for (int step = begin; step < begin + PASS; ++step) {
                if (first == 0) {
                    weights[step] = codes(step);
                }
            }
            DSPARK_UNROLL
            for (int i = 0; i < count; ++i) {
                DSPARK_UNROLL
                for (int step = begin; step < begin + PASS; ++step) {
                    const ints w = weights[step], x = inputs(first + i, step);
                    const ints pairs = BITS == 8 ? DSPARK_OP(maddubs_epi16)(DSPARK_OP(abs_epi8)(w), with_signs(x, w)) :
                                                   DSPARK_OP(maddubs_epi16)(w, x);
                    words[i]         = step % NARROW == 0 ? pairs : add16(words[i], pairs);
                }
                if ((begin + PASS) % NARROW == 0) {
                    ints sum = begin < NARROW ? add_word_pairs(words[i]) : add32(sums[i], add_word_pairs(words[i]));
                    if (NARROW < N) {
                        pin(sum);
                    }
                    sums[i] = sum;
                }
            }
        }
        DSPARK_UNROLL
        for (int i = 0; i < count; ++i) {
            finish(first + i, sums[i]);
        }
    }
}

// The starts of a half run are two 16-bit numbers, one for each of a lane's narrow sums. Those may wrap around on
// the way, but end within 8 * 32 * 127, so 6-bit codes are widened only once.
#    define DSPARK_NARROW_STARTS

DSPARK_INLINE void set_narrow_starts(run_input & x, const int8_t * codes, int8_t zero) {
    __m256i words = _mm256_maddubs_epi16(_mm256_set1_epi8(zero), load256(codes));
    words         = _mm256_add_epi16(words, _mm256_shuffle_epi32(words, 0x4e));
    words         = _mm256_add_epi16(words, _mm256_shuffle_epi32(words, 0xb1));
    words         = _mm256_sub_epi16(_mm256_setzero_si256(), words);
    x.starts[0]   = _mm256_extract_epi32(words, 0);
    x.starts[1]   = _mm256_extract_epi32(words, 4);
}

template <int BITS, int TOKENS, int FIRST, int N, typename Codes, typename Start, typename Finish>
DSPARK_INLINE void for_each_dot(Codes codes, const run_input * x, Start start, Finish finish) {
    const auto inputs = [&](int token, int step) {
        return splat32(read<int32_t>(x[token].codes + 4 * (FIRST + step)));
    };
    if constexpr (N == 4) {
        const ints weights[N] = { codes(FIRST), codes(FIRST + 1), codes(FIRST + 2), codes(FIRST + 3) };
        DSPARK_UNROLL
        for (int token = 0; token < TOKENS; ++token) {
            ints words = start(token, splat32(0));
            DSPARK_UNROLL
            for (int step = 0; step < N; ++step) {
                words = add16(words, DSPARK_OP(maddubs_epi16)(weights[step], inputs(token, step)));
            }
            finish(token, add_word_pairs(words));
        }
    } else {
        constexpr int AT_ONCE = TOKENS > 4 ? (TOKENS + 1) / 2 : TOKENS;  // more would not fit in 16 registers
        for_each_narrow_dot<BITS, TOKENS, N, AT_ONCE>([&](int step) { return codes(FIRST + step); }, inputs,
                                                      [&](int token, ints dots) { finish(token, start(token, dots)); });
    }
}

#    ifndef DSPARK_AVX512
#        define DSPARK_RUNS_IN_LANES
#    endif

#endif

}  // namespace dspark::lanes
