// Products with W4 and W6 weights. Each 32-bit lane sums 32 weights of one row, so the stored bytes need no shuffling.
#pragma once

#include "ggml-dspark-blocks.h"
#include "kernels.h"
#include "simd.h"

#ifdef DSPARK_I8MM
#    include "product-i8mm.h"
#endif

#include <algorithm>
#include <type_traits>

namespace dspark::grouped {

using namespace simd;

template <typename Block> struct kernel {
    static constexpr int BLOCK_VALUES = DSPARK_BLOCK;
    static constexpr int BITS         = std::is_same_v<Block, dspark_block_w4> ? 4 : 6;

    // 256 inputs of one token, in the order of the weights' codes.
    struct input {
        int8_t steps[8][32];
        float  scales[8];
        float  negated_sums[2];  // per group; times zero * scale, they take the zero point out
        float  padding[6];
#ifdef DSPARK_I8MM
        i8mm::paired_steps paired;
#endif
    };

    static void quantize(const float * values, input * tile, int token, [[maybe_unused]] int n_tokens) {
        input & out         = tile[token];
        out.negated_sums[0] = out.negated_sums[1] = 0.0f;
        for (int lane = 0; lane < 8; ++lane) {
            const quantized32 q = quantize32(values + 32 * lane);
            for (int step = 0; step < 8; ++step) {
                memcpy(out.steps[step] + 4 * lane, q.codes + 4 * step, 4);
            }
            out.scales[lane] = q.scale;
            out.negated_sums[lane / 4] -= q.scale * q.sum;
        }
#ifdef DSPARK_I8MM
        i8mm::pair_up(tile, token, n_tokens);
#endif
    }

    // One block of HALVES rows, zero points aside.
    template <int TOKENS>
    static DSPARK_INLINE void add_block(const char * const * rows,
                                        size_t               offset,
                                        const input *        x,
                                        const floats *       before,
                                        floats *             sums) {
        const auto block = [&](int h) {
            return reinterpret_cast<const Block *>(rows[h] + offset);
        };

        ints codes[8];
        DSPARK_UNROLL
        for (int step = 0; step < 8; ++step) {
            const ints low = from_halves([&](int h) { return load256(block(h)->low[step / 2]); });
            codes[step]    = bit_and(step % 2 ? shift_right(low, 4) : low, splat8(15));
            if constexpr (BITS == 6) {
                const ints high  = from_halves([&](int h) { return load256(block(h)->high[step / 4]); });
                const ints moved = step % 4 == 3 ? shift_right(high, 2) : shift_left(high, 4 - step % 4 * 2);
                codes[step]      = bit_or(codes[step], bit_and(moved, splat8(0x30)));
            }
            pin(codes[step]);
        }
        const floats scales = widen_halves([&](int h) { return repeat_halves(block(h)->scale); });

        for_each_dot<BITS, TOKENS>(
            codes, [](int) { return splat32(0); }, [&](int token, int step) { return repeat256(x[token].steps[step]); },
            [&](int token, ints dot) {
                floats sum = fma(mul(scales, as_floats(repeat256(x[token].scales))), to_floats(dot), before[token]);
                pin(sum);
                sums[token] = sum;
            });
    }

    // The zero points of one block of LANES rows, one row in each lane.
    template <int TOKENS>
    static DSPARK_INLINE void add_zeros(const char * const * rows, size_t offset, const input * x, floats * sums) {
        ints tail[4];  // the last two words hold: codes, scale 0; scale 1, zero 0, zero 1
        transpose_words(rows, offset + sizeof(Block) - 16, tail);
        const floats first =
            mul(widen_words(shift_right(tail[2], 16)), to_floats(bit_and(shift_right(tail[3], 16), splat32(255))));
        const floats second = mul(widen_words(bit_and(tail[3], splat32(0xffff))), to_floats(shift_right(tail[3], 24)));
        DSPARK_UNROLL
        for (int token = 0; token < TOKENS; ++token) {
            const float * negated = x[token].negated_sums;
            sums[token]           = fma(second, splat(negated[1]), fma(first, splat(negated[0]), sums[token]));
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
        const char * rows[PANEL_ROWS];
        for (int row = 0; row < PANEL_ROWS; ++row) {
            rows[row] = first + std::min(row, n_rows - 1) * p.row_bytes;
        }
        const floats nothing[TOKENS] = {};
        floats       sums[PANEL_ROWS / HALVES][TOKENS];
        floats       zeros[PANEL_ROWS / LANES][TOKENS] = {};

        // block by block, so that its inputs stay in the L1 cache while all rows pass
        for (int64_t block = 0; block < p.width / DSPARK_BLOCK; ++block, inputs += TOKENS) {
            DSPARK_LOOP
            for (int row = 0; row < PANEL_ROWS; row += HALVES, ahead += HALVES * sizeof(Block)) {
                DSPARK_UNROLL
                for (size_t line = 0; line < HALVES * sizeof(Block); line += 64) {
                    prefetch(ahead + line);
                }
                floats * sum = sums[row / HALVES];
#ifdef DSPARK_I8MM
                if constexpr (TOKENS > 1) {
                    floats * const both[2]   = { sum, sums[row | 1] };
                    const floats * before[2] = { block == 0 ? nothing : both[0], block == 0 ? nothing : both[1] };
                    if (row % 2 == 0) {
                        const auto at = [&](int r) {
                            return reinterpret_cast<const Block *>(rows[r]) + block;
                        };
                        i8mm::add_blocks<BITS, TOKENS>(at(row), at(row + 1), inputs, before, both);
                    }
                    if constexpr (constexpr int LAST = TOKENS - 1; TOKENS % 2) {
                        add_block<1>(rows + row, block * sizeof(Block), inputs + LAST, before[0] + LAST, sum + LAST);
                    }
                    continue;
                }
#endif
                add_block<TOKENS>(rows + row, block * sizeof(Block), inputs, block == 0 ? nothing : sum, sum);
            }
            for (int row = 0; row < PANEL_ROWS; row += LANES) {
                add_zeros<TOKENS>(rows + row, block * sizeof(Block), inputs, zeros[row / LANES]);
            }
        }

        for (int token = 0; token < TOKENS; ++token) {
            for (int row = 0; row < n_rows; row += LANES) {
                const floats total = sum_halves([&](int i) { return sums[row / HALVES + i][token]; });
                store_first(outputs + token * p.n_rows + row, add(total, zeros[row / LANES][token]), n_rows - row);
            }
        }
    }
};

}  // namespace dspark::grouped
