// What the products need of NEON, with and without i8mm. Included by lanes.h; x86.h says what each function does.
#pragma once

namespace dspark::lanes {

constexpr bool SIGNED_BYTES = true;

DSPARK_INLINE int8x16_t as_bytes(int32x4_t v) {
    return vreinterpretq_s8_s32(v);
}

DSPARK_INLINE void load_panel(const panel & rows, ints * out) {
    const char * first = opaque(rows.first);
    transpose_words([&](int row) { return first + row * rows.stride; }, out);
}

DSPARK_INLINE floats low_halves(ints v) {
    return { widen(vmovn_u32(vreinterpretq_u32_s32(v.low))), widen(vmovn_u32(vreinterpretq_u32_s32(v.high))) };
}

DSPARK_INLINE ints high_nibbles(ints v) {
    const auto shifted = [](int32x4_t words) {
        return vreinterpretq_s32_u8(vshrq_n_u8(vreinterpretq_u8_s32(words), 4));
    };
    return { shifted(v.low), shifted(v.high) };
}

DSPARK_INLINE ints look_up(const int8_t * table, ints indices) {
    const auto entries = [&](int32x4_t v) {
        return vreinterpretq_s32_s8(vqtbl1q_s8(vld1q_s8(table), vreinterpretq_u8_s32(v)));
    };
    return { entries(indices.low), entries(indices.high) };
}

DSPARK_INLINE rounded_run round_run(const float * values, int stride) {
    floats x[4], peak = splat(0.0f);
    for (int i = 0; i < 4; ++i) {
        x[i] = load(values + stride * i);
        peak = max(peak, { vabsq_f32(x[i].low), vabsq_f32(x[i].high) });
    }
    const float top     = max8(peak);
    const float inverse = top > 1e-30f ? 127.0f / top : 0.0f;

    rounded_run out = { {}, top / 127.0f, {} };
    for (int i = 0; i < 4; ++i) {
        const floats    scaled = mul(x[i], splat(inverse));
        const int16x8_t codes  = vmovn_high_s32(vmovn_s32(vcvtnq_s32_f32(scaled.low)), vcvtnq_s32_f32(scaled.high));
        vst1_s8(out.codes + 8 * i, vmovn_s16(codes));
        out.half_sums[i / 2] += vaddvq_s16(codes);
    }
    return out;
}

#ifdef DSPARK_I8MM

// The matrix instruction multiplies 8 columns of two tokens and of two rows. So a register holds two steps of two rows:
// an even step has rows 0 to 3, and the odd one after it rows 4 to 7. The inputs of two tokens are interleaved likewise.

DSPARK_INLINE ints zip_halves(int32x4_t a, int32x4_t b) {
    const int64x2_t first = vreinterpretq_s64_s32(a), second = vreinterpretq_s64_s32(b);
    return { vreinterpretq_s32_s64(vzip1q_s64(first, second)), vreinterpretq_s32_s64(vzip2q_s64(first, second)) };
}

DSPARK_INLINE void load_codes(const panel & rows, ints * out) {
    DSPARK_UNROLL
    for (int quad = 0; quad < 2; ++quad) {
        const auto pair = [&](int row) {
            return zip_halves(load_words(rows.first, row * rows.stride),
                              load_words(rows.first, (row + 1) * rows.stride));
        };
        const ints first = pair(4 * quad), second = pair(4 * quad + 2);
        out[quad]     = { first.low, second.low };
        out[quad + 2] = { first.high, second.high };
    }
}

template <typename Steps> DSPARK_INLINE ints as_codes(Steps steps, int step) {
    const auto      quad = step % 2 ? &ints::high : &ints::low;
    const int32x4_t even = steps(step & ~1).*quad, odd = steps(step | 1).*quad;
    return { vzip1q_s32(even, odd), vzip2q_s32(even, odd) };
}

DSPARK_INLINE int8_t * place_of_step(run_input * x, int token, int n_tokens, int step) {
    if ((token | 1) >= n_tokens) {
        return x[token].codes + 4 * step;
    }
    return x[(token & ~1) + step / 4].codes + step % 4 / 2 * 16 + token % 2 * 8 + step % 2 * 4;
}

template <int BITS, int TOKENS, int FIRST, int N, typename Codes, typename Start, typename Finish>
DSPARK_INLINE void for_each_dot(Codes codes, const run_input * x, Start start, Finish finish) {
    ints sums[TOKENS + TOKENS % 2] = {};  // for a pair of tokens: rows 0 to 3 of both, then rows 4 to 7
    DSPARK_UNROLL
    for (int step = FIRST; step < FIRST + N; ++step) {
        const ints weights = codes(step);
        DSPARK_UNROLL
        for (int token = 0; token < TOKENS; token += 2) {
            ints sum = sums[token + step % 2];
            if (token + 1 < TOKENS) {
                const int8x16_t inputs = vld1q_s8(x[token + step / 4].codes + step % 4 / 2 * 16);
                sum                    = { vmmlaq_s32(sum.low, inputs, as_bytes(weights.low)),
                                           vmmlaq_s32(sum.high, inputs, as_bytes(weights.high)) };
            } else {  // a token with no partner gets two partial sums for each row
                const int8x16_t inputs =
                    vreinterpretq_s8_s64(vdupq_n_s64(read<int64_t>(x[token].codes + step / 2 * 8)));
                sum = { vdotq_s32(sum.low, inputs, as_bytes(weights.low)),
                        vdotq_s32(sum.high, inputs, as_bytes(weights.high)) };
            }
            pin(sum);
            sums[token + step % 2] = sum;
        }
    }
    DSPARK_UNROLL
    for (int token = 0; token < TOKENS; token += 2) {
        const ints upper = sums[token], lower = sums[token + 1];
        if (token + 1 < TOKENS) {
            const ints first = zip_halves(upper.low, upper.high), second = zip_halves(lower.low, lower.high);
            finish(token, start(token, ints{ first.low, second.low }));
            finish(token + 1, start(token + 1, ints{ first.high, second.high }));
        } else {
            finish(token, start(token, ints{ vpaddq_s32(upper.low, upper.high), vpaddq_s32(lower.low, lower.high) }));
        }
    }
}

#else

DSPARK_INLINE void load_codes(const panel & rows, ints * out) {
    load_panel(rows, out);
}

template <typename Steps> DSPARK_INLINE ints as_codes(Steps steps, int step) {
    return steps(step);
}

DSPARK_INLINE int8_t * place_of_step(run_input * x, int token, int /* n_tokens */, int step) {
    return x[token].codes + 4 * step;
}

template <int STEP> DSPARK_INLINE ints add_dots(ints sum, const ints * codes, int8x16_t inputs) {
    return { vdotq_laneq_s32(sum.low, as_bytes(codes[STEP].low), inputs, STEP),
             vdotq_laneq_s32(sum.high, as_bytes(codes[STEP].high), inputs, STEP) };
}

template <int BITS, int TOKENS, int FIRST, int N, typename Codes, typename Start, typename Finish>
DSPARK_INLINE void for_each_dot(Codes codes, const run_input * x, Start start, Finish finish) {
    ints sums[TOKENS];
    DSPARK_UNROLL
    for (int step = FIRST; step < FIRST + N; step += 4) {
        const ints weights[4] = { codes(step), codes(step + 1), codes(step + 2), codes(step + 3) };
        DSPARK_UNROLL
        for (int token = 0; token < TOKENS; ++token) {
            const int8x16_t inputs = vld1q_s8(x[token].codes + 4 * step);

            ints sum = step == FIRST ? start(token, splat32(0)) : sums[token];
            sum      = add_dots<1>(add_dots<0>(sum, weights, inputs), weights, inputs);
            sum      = add_dots<3>(add_dots<2>(sum, weights, inputs), weights, inputs);
            pin(sum);
            sums[token] = sum;
            if (step + 4 == FIRST + N) {
                finish(token, sum);
            }
        }
    }
}

#endif

}  // namespace dspark::lanes
