// W4 and W6 for AVX2 without VNNI, where a lane holds a run of one row, as the file has it.
//
// Dot products take so many instructions here that nothing is free to transpose weights or to broadcast inputs. Rows in
// lanes would be a tenth slower. A row's sum is built in one order: its blocks from first to last, then their zero points.
#pragma once

#include "ggml-dspark-blocks.h"
#include "lanes.h"

namespace dspark::lanes {

template <typename Block, int BITS> struct runs_in_lanes {
    static constexpr int  BLOCK_VALUES = DSPARK_BLOCK, INPUT_VALUES = DSPARK_BLOCK;
    static constexpr bool UNPACKS = false;

    static constexpr int QUAD         = 4;   // blocks whose groups fill the lanes
    static constexpr int SLICE_INPUTS = 64;  // blocks of inputs that stay in the L1 cache while a panel's rows pass

    // One block of one token, in the order of the weights' codes. A tile is laid out as [block][token].
    struct input {
        int8_t steps[8][32];
        float  scales[8];
        float  negated_sums[2 * QUAD];  // of a quad's groups, in its first block; they take the zero points out
    };

    static_assert(sizeof(input) <= 8 * sizeof(run_input));

    static void round_block(const float * values, input * x, int64_t block, int64_t n_blocks, int n_tokens) {
        input & out     = x[block * n_tokens];
        float * negated = x[(block - block % QUAD) * n_tokens].negated_sums + block % QUAD * 2;
        std::fill_n(negated, block + 1 < n_blocks ? 2 : 2 * (QUAD - block % QUAD), 0.0f);
        for (int lane = 0; lane < 8; ++lane) {
            const rounded_run rounded = round_run(values + RUN * lane, 8);
            for (int step = 0; step < 8; ++step) {
                memcpy(out.steps[step] + 4 * lane, rounded.codes + 4 * step, 4);
            }
            out.scales[lane] = rounded.scale;
            negated[lane / 4] -= rounded.scale * (rounded.half_sums[0] + rounded.half_sums[1]);
        }
    }

    static void
    round(const float * values, int64_t begin, int64_t end, int64_t width, input * tile, int token, int n_tokens) {
        for (int64_t first = begin; first < end; first += DSPARK_BLOCK) {
            round_block(values + first, tile + token, first / DSPARK_BLOCK, width / DSPARK_BLOCK, n_tokens);
        }
    }

    template <int TOKENS> static DSPARK_INLINE void add_block(const Block & block, const input * x, floats * sums) {
        const auto codes = [&](int step) {
            const ints low = bits_of(load256(block.low[step / 2]), step % 2 * 4, 4);
            if constexpr (BITS == 6) {
                return bit_or(low, bits_of(load256(block.high[step / 4]), step % 4 * 2, 2, 4));
            } else {
                return low;
            }
        };
        const __m128i to_lanes = _mm_setr_epi8(0, 1, 0, 1, 0, 1, 0, 1, 2, 3, 2, 3, 2, 3, 2, 3);
        const floats  scales =
            _mm256_cvtph_ps(_mm_shuffle_epi8(_mm_cvtsi32_si128(read<int32_t>(block.scale)), to_lanes));
        for_each_narrow_dot<BITS, TOKENS, 8, TOKENS>(
            codes, [&](int token, int step) { return load256(x[token].steps[step]); },
            [&](int token, ints dots) {
                sums[token] = fma(mul(scales, load(x[token].scales)), to_floats(dots), sums[token]);
            });
    }

    // Scale times zero point, for the groups of up to QUAD blocks.
    static DSPARK_INLINE floats offsets_of(const Block * blocks, int64_t count) {
        const auto tail = [&](int i) {
            const Block * end = blocks + std::min<int64_t>(i + 1, count);
            return _mm_loadl_epi64(reinterpret_cast<const __m128i *>(reinterpret_cast<const char *>(end) - 8));
        };
        const __m128i order  = _mm_setr_epi8(2, 3, 4, 5, 10, 11, 12, 13, 6, 7, 14, 15, 0, 0, 0, 0);
        const __m128i first  = _mm_shuffle_epi8(_mm_unpacklo_epi64(tail(0), tail(1)), order);
        const __m128i second = _mm_shuffle_epi8(_mm_unpacklo_epi64(tail(2), tail(3)), order);
        const floats  zeros  = to_floats(_mm256_cvtepu8_epi32(_mm_unpackhi_epi32(first, second)));
        return mul(_mm256_cvtph_ps(_mm_unpacklo_epi64(first, second)), zeros);
    }

    // Lane r is the sum of the lanes of row(r).
    template <typename Row> static DSPARK_INLINE floats sum_rows(Row row) {
        const auto pairs = [](floats a, floats b) {  // what vhaddps gives, which is slow on AMD's cores
            return add(_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xdd));
        };
        const floats low  = pairs(pairs(row(0), row(1)), pairs(row(2), row(3)));
        const floats high = pairs(pairs(row(4), row(5)), pairs(row(6), row(7)));
        return add(_mm256_blend_ps(low, high, 0xf0), _mm256_permute2f128_ps(low, high, 0x21));
    }

    // A panel times a tile. Prefetches as many bytes as it reads, from `ahead` on.
    template <int TOKENS>
    static void stream_panel(panel rows, int64_t n_blocks, const input * x, const char * ahead, floats * totals) {
        floats partial[LANES][TOKENS];
        for (int64_t begin = 0; begin < n_blocks; begin += SLICE_INPUTS / TOKENS) {
            const int64_t end = std::min(begin + SLICE_INPUTS / TOKENS, n_blocks);
            for (int row = 0; row < opaque(LANES); ++row) {
                const Block * blocks = reinterpret_cast<const Block *>(rows.first + row * rows.stride);

                floats sums[TOKENS];
                DSPARK_UNROLL
                for (int token = 0; token < TOKENS; ++token) {
                    sums[token] = begin == 0 ? splat(0.0f) : partial[row][token];
                }
                DSPARK_LOOP
                for (int64_t block = begin; block < end; ++block, ahead += sizeof(Block)) {
                    DSPARK_UNROLL
                    for (size_t line = 0; line < sizeof(Block); line += 64) {
                        prefetch(ahead + line);
                    }
                    add_block<TOKENS>(blocks[block], x + block * TOKENS, sums);
                }
                DSPARK_LOOP
                for (int64_t quad = end == n_blocks ? 0 : n_blocks; quad < n_blocks; quad += QUAD) {
                    const floats offsets = offsets_of(blocks + quad, n_blocks - quad);
                    DSPARK_UNROLL
                    for (int token = 0; token < TOKENS; ++token) {
                        sums[token] = fma(offsets, load(x[quad * TOKENS + token].negated_sums), sums[token]);
                    }
                }
                DSPARK_UNROLL
                for (int token = 0; token < TOKENS; ++token) {
                    partial[row][token] = sums[token];
                }
            }
        }
        DSPARK_LOOP
        for (int token = 0; token < TOKENS; ++token) {
            totals[token] = sum_rows([&](int row) { return partial[row][token]; });
        }
    }
};

}  // namespace dspark::lanes
