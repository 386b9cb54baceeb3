// Products with W4 and W6 weights. Each 32-bit lane sums 32 weights of one row, so the stored bytes need no shuffling.
//
// A row's sum is built in one order for every tile shape: its blocks from first to last, then their zero points.
// A tile walks along its rows, so that weights stream in order and sums stay near the registers.
#pragma once

#include "ggml-dspark-blocks.h"
#include "kernels.h"
#include "product-inputs.h"
#include "simd.h"

#ifdef DSPARK_I8MM
#    include "product-i8mm.h"
#endif

#include <algorithm>
#include <type_traits>

namespace dspark::grouped {

using namespace simd;

constexpr int QUAD = 4;           // blocks whose groups fill 8 lanes

constexpr int SLICE_INPUTS = 64;  // blocks of inputs that stay in the L1 cache while a panel's rows pass

template <typename Block> struct kernel {
    static constexpr int BLOCK_VALUES = DSPARK_BLOCK;
    static constexpr int BITS         = std::is_same_v<Block, dspark_block_w4> ? 4 : 6;

    // 256 inputs of one token, in the order of the weights' codes.
    struct input {
        int8_t steps[8][32];
        float  scales[8];
        float  negated_sums[2 * QUAD];  // of a quad's groups, in its first block; they take the zero points out
#ifdef DSPARK_I8MM
        i8mm::paired_steps paired;
#endif
    };

    static void quantize(const float * values, const input_tile<input> & tile, int64_t block, int token) {
        input & out     = tile.at(block)[token];
        float * negated = tile.at(block - block % QUAD)[token].negated_sums + block % QUAD * 2;
        std::fill_n(negated, block + 1 < tile.n_blocks ? 2 : 2 * (QUAD - block % QUAD), 0.0f);
        for (int lane = 0; lane < 8; ++lane) {
            const quantized32 q = quantize32(values + 32 * lane);
            for (int step = 0; step < 8; ++step) {
                memcpy(out.steps[step] + 4 * lane, q.codes + 4 * step, 4);
            }
            out.scales[lane] = q.scale;
            negated[lane / 4] -= q.scale * q.sum;
        }
#ifdef DSPARK_I8MM
        i8mm::pair_up(tile.at(block), token, tile.n_tokens);
#endif
    }

    // One block of ROWS * HALVES rows, for the tokens from FIRST on.
    template <int ROWS, int TOKENS, int FIRST = 0>
    static DSPARK_INLINE void add_block(const Block * const * rows,
                                        int64_t               block,
                                        const input *         x,
                                        floats (*sums)[TOKENS]) {
        const auto codes = [&](int row, int step) {
            const auto at = [&](int h) -> const Block & {
                return rows[row * HALVES + h][block];
            };
            const ints bytes = from_halves([&](int h) { return load256(at(h).low[step / 2]); });
            const ints low   = bit_and(step % 2 ? shift_right(bytes, 4) : bytes, splat8(15));
            if constexpr (BITS == 6) {
                const ints high  = from_halves([&](int h) { return load256(at(h).high[step / 4]); });
                const ints moved = step % 4 == 3 ? shift_right(high, 2) : shift_left(high, 4 - step % 4 * 2);
                return bit_or(low, bit_and(moved, splat8(0x30)));
            } else {
                return low;
            }
        };
        for_each_dot<BITS, ROWS, TOKENS - FIRST>(
            codes, [&](int token, int step) { return repeat256(x[FIRST + token].steps[step]); },
            [&](int row, int token, ints dots) {
                const floats scales =
                    widen_halves([&](int h) { return repeat_halves(rows[row * HALVES + h][block].scale); });
                floats & sum = sums[row][FIRST + token];
                sum          = fma(mul(scales, as_floats(repeat256(x[FIRST + token].scales))), to_floats(dots), sum);
            });
    }

    // The zero points of HALVES whole rows: a short dot product with the sums of the inputs' groups.
    template <int TOKENS>
    static DSPARK_INLINE void add_zero_points(const Block * const * rows,
                                              int64_t               n_blocks,
                                              const input *         inputs,
                                              floats *              totals) {
        floats sums[TOKENS];
        DSPARK_UNROLL
        for (int token = 0; token < TOKENS; ++token) {
            sums[token] = totals[token];
        }
        const auto add_quad = [&](int64_t first, int count) {
            const floats offsets = group_offsets(
                [&](int h, int i) { return reinterpret_cast<const char *>(rows[h] + first + std::min(i + 1, count)); });
            DSPARK_UNROLL
            for (int token = 0; token < TOKENS; ++token) {
                sums[token] =
                    fma(offsets, as_floats(repeat256(inputs[first * TOKENS + token].negated_sums)), sums[token]);
            }
        };
        int64_t first = 0;
        DSPARK_LOOP
        for (; first + QUAD <= n_blocks; first += QUAD) {
            add_quad(first, QUAD);
        }
        if (first < n_blocks) {
            add_quad(first, n_blocks - first);
        }
        DSPARK_UNROLL
        for (int token = 0; token < TOKENS; ++token) {
            totals[token] = sums[token];
        }
    }

    // Blocks `begin` to `end` of ROWS * HALVES rows. Prefetches as many bytes as it reads, from `ahead` on.
    template <int ROWS, int TOKENS>
    static DSPARK_INLINE void add_slice(const product &       p,
                                        const Block * const * rows,
                                        int64_t               begin,
                                        int64_t               end,
                                        const input *         inputs,
                                        floats (*totals)[TOKENS],
                                        const char *& ahead) {
        floats sums[ROWS][TOKENS];
        DSPARK_UNROLL
        for (int i = 0; i < ROWS * TOKENS; ++i) {
            sums[i / TOKENS][i % TOKENS] = begin == 0 ? splat(0.0f) : totals[i / TOKENS][i % TOKENS];
        }
        DSPARK_LOOP
        for (int64_t block = begin; block < end; ++block, ahead += ROWS * HALVES * sizeof(Block)) {
            DSPARK_UNROLL
            for (size_t line = 0; line < ROWS * HALVES * sizeof(Block); line += 64) {
                prefetch(ahead + line);
            }
            const input * x = inputs + block * TOKENS;
#ifdef DSPARK_I8MM
            if constexpr (TOKENS > 1) {
                i8mm::add_blocks<BITS, TOKENS>(rows[0] + block, rows[1] + block, x, sums);
                if constexpr (TOKENS % 2) {
                    add_block<ROWS, TOKENS, TOKENS - 1>(rows, block, x, sums);
                }
                continue;
            }
#endif
            add_block<ROWS, TOKENS>(rows, block, x, sums);
        }
        if (end * DSPARK_BLOCK == p.width) {
            DSPARK_UNROLL
            for (int row = 0; row < ROWS; ++row) {
                add_zero_points<TOKENS>(rows + row * HALVES, end, inputs, sums[row]);
            }
        }
        DSPARK_UNROLL
        for (int i = 0; i < ROWS * TOKENS; ++i) {
            totals[i / TOKENS][i % TOKENS] = sums[i / TOKENS][i % TOKENS];
        }
    }

    // Up to PANEL_ROWS rows by TOKENS tokens.
    template <int TOKENS>
    static void panel(const product & p,
                      const char *    first,
                      int             n_rows,
                      const input *   inputs,
                      float *         outputs,
                      const char *    ahead) {
        constexpr int ROWS  = TOKENS > 1 ? TILE_ROWS : 1;
        constexpr int SLICE = SLICE_INPUTS / TOKENS;

        const Block * rows[PANEL_ROWS];
        for (int row = 0; row < PANEL_ROWS; ++row) {
            rows[row] = reinterpret_cast<const Block *>(first + std::min(row, n_rows - 1) * p.row_bytes);
        }
        floats totals[PANEL_ROWS / HALVES][TOKENS];
        for (int64_t begin = 0, n_blocks = p.width / DSPARK_BLOCK; begin < n_blocks; begin += SLICE) {
            const int64_t end = std::min(begin + SLICE, n_blocks);
            DSPARK_LOOP
            for (int row = 0; row < PANEL_ROWS; row += ROWS * HALVES) {
                add_slice<ROWS, TOKENS>(p, rows + row, begin, end, inputs, totals + row / HALVES, ahead);
            }
        }
        for (int token = 0; token < TOKENS; ++token) {
            for (int row = 0; row < n_rows; row += LANES) {
                const floats total = sum_halves([&](int i) { return totals[row / HALVES + i][token]; });
                store_first(outputs + token * p.n_rows + row, total, n_rows - row);
            }
        }
    }
};

}  // namespace dspark::grouped
