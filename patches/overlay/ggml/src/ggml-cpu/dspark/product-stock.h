// Products with ggml's 32-weight blocks, read in place. Each 32-bit lane sums one block of another row.
#pragma once

#include "kernels.h"
#include "product-inputs.h"
#include "simd.h"

#include <algorithm>

namespace dspark::stock {

using namespace simd;

// Q4_0, Q5_0 and Q8_0: an F16 scale, for Q5_0 32 high bits, then the codes.
template <int BITS> struct kernel {
    static constexpr int    BLOCK_VALUES = 32;
    static constexpr size_t BLOCK_BYTES  = 2 + 4 * BITS;
    static constexpr int    ZERO         = BITS == 8 && SIGNED_BYTES ? 0 : 1 << (BITS - 1);

    struct input {
        int32_t steps[8];
        float   scale;
        int32_t offset;  // takes the zero point out
    };

    static void quantize(const float * values, const input_tile<input> & tile, int64_t block, int token) {
        input &           out = tile.at(block)[token];
        const quantized32 q   = quantize32(values);
        memcpy(out.steps, q.codes, sizeof(out.steps));
        out.scale  = q.scale;
        out.offset = -ZERO * q.sum;
    }

    static DSPARK_INLINE void unpack(const char * const * rows, size_t block, ints * steps) {
        transpose_words(rows, block + BLOCK_BYTES - 16, steps + 4);
        if constexpr (BITS == 8) {
            transpose_words(rows, block + 2, steps);
            DSPARK_UNROLL
            for (int s = 0; ZERO != 0 && s < 8; ++s) {
                steps[s] = bit_xor(steps[s], splat8(-128));
            }
        } else {
            DSPARK_UNROLL
            for (int s = 0; s < 4; ++s) {
                steps[s]     = bit_and(steps[s + 4], splat8(15));
                steps[s + 4] = bit_and(shift_right(steps[s + 4], 4), splat8(15));
            }
        }
        if constexpr (BITS == 5) {
            ints head[4];
            transpose_words(rows, block + 2, head);
            DSPARK_UNROLL
            for (int s = 0; s < 8; ++s) {
                steps[s] = bit_or(steps[s], spread_bits(head[0], 4 * s));
            }
        }
    }

    // Up to PANEL_ROWS rows by TOKENS tokens. Prefetches as many bytes as it reads, from `ahead` on.
    template <int TOKENS>
    static void panel(const product & p,
                      const char *    first,
                      int             n_rows,
                      const input *   inputs,
                      float *         outputs,
                      const char *    ahead) {
        for (int row = 0; row < n_rows; row += LANES) {
            const char * rows[LANES];
            for (int lane = 0; lane < LANES; ++lane) {
                rows[lane] = first + std::min(row + lane, n_rows - 1) * p.row_bytes;
            }
            floats sums[TOKENS];
            std::fill(sums, sums + TOKENS, splat(0.0f));

            for (int64_t block = 0; block < p.width / BLOCK_VALUES; ++block) {
                DSPARK_UNROLL
                for (size_t line = 0; line < LANES * BLOCK_BYTES; line += 64) {
                    prefetch(ahead + line);
                }
                ahead += LANES * BLOCK_BYTES;

                ints steps[8];
                unpack(rows, block * BLOCK_BYTES, steps);
                const floats scales =
                    widen_halves([&](int h) { return gather_halves(rows + 8 * h, block * BLOCK_BYTES); });

                const input * x = inputs + block * TOKENS;
                for_each_dot<BITS, 1, TOKENS>([&](int, int step) { return steps[step]; },
                                              [&](int token, int step) { return splat32(x[token].steps[step]); },
                                              [&](int, int token, ints dots) {
                                                  dots = ZERO == 0 ? dots : add32(dots, splat32(x[token].offset));
                                                  sums[token] = fma(mul(scales, splat(x[token].scale)), to_floats(dots),
                                                                    sums[token]);
                                              });
            }
            for (int token = 0; token < TOKENS; ++token) {
                store_first(outputs + token * p.n_rows + row, sums[token], n_rows - row);
            }
        }
    }
};

}  // namespace dspark::stock
