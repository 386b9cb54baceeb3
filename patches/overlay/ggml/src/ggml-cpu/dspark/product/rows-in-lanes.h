// The kernel of a type that types.h describes: how it rounds inputs, and its loops for few tokens and for many.
#pragma once

#include "../kernels.h"
#include "tile.h"

namespace dspark::lanes {

template <typename Type> struct rows_in_lanes {
    using input = run_input;
    using group = unpacked_group<Type>;

    static constexpr int  BLOCK_VALUES = Type::BLOCK_VALUES, BLOCK_BYTES = Type::BLOCK_BYTES;
    static constexpr int  INPUT_VALUES = RUN, GROUP_VALUES = Type::GROUP_RUNS * RUN;
    static constexpr bool UNPACKS = true;

    // Columns `begin` to `end` of one token of a tile.
    static void round(const float * values,
                      int64_t       begin,
                      int64_t       end,
                      int64_t /* width */,
                      input * tile,
                      int     token,
                      int     n_tokens) {
        input * x = tile + begin / RUN * n_tokens;
        for (int64_t first = begin; first < end; first += GROUP_VALUES) {
            float negated_sum = 0.0f;
            for (int run = 0; run < opaque(Type::GROUP_RUNS); ++run, x += n_tokens) {
                const rounded_run rounded = round_run(values + first + 8 * run, 8 * Type::GROUP_RUNS);
                DSPARK_UNROLL
                for (int step = 0; step < 8; ++step) {
                    // in W4 and W6, each 8 columns are a step of low nibbles and a step of high ones
                    const int from = Type::GROUP_RUNS == 1 ? step : step % 4 * 2 + step / 4;
                    memcpy(place_of_step(x, token, n_tokens, step), rounded.codes + 4 * from, 4);
                }
                const int sum = rounded.half_sums[0] + rounded.half_sums[1];
                negated_sum -= rounded.scale * sum;

                x[token].scale       = rounded.scale;
                x[token].negated_sum = negated_sum;
                x[token].starts[0]   = -Type::ZERO * (Type::HALF_RUNS ? rounded.half_sums[0] : sum);
                x[token].starts[1]   = -Type::ZERO * rounded.half_sums[1];
#ifdef DSPARK_NARROW_STARTS
                if constexpr (Type::HALF_RUNS) {
                    set_narrow_starts(x[token], rounded.codes, Type::ZERO);
                }
#endif
            }
        }
    }

    // A panel times a tile, straight from the file. Prefetches as many bytes as it reads, from `ahead` on.
    template <int TOKENS>
    static void stream_panel(panel rows, int64_t n_blocks, const input * x, const char * ahead, floats * totals) {
        typename block_reader<Type>::block_words words[2];

        streaming_tile<Type, TOKENS> sink = {
            { x, {}, {} },
            {},
            ahead
        };
        sink.reader.start(rows, words[0]);
        sink.reader.read_all();
        DSPARK_LOOP
        for (int64_t block = 0; block < n_blocks; ++block) {
            const panel next = rows.after(block + 1 < n_blocks ? BLOCK_BYTES : 0);
            sink.reader.start(next, words[(block + 1) & 1]);
            Type::unpack(rows, words[block & 1], sink);
            rows = next;
        }
        DSPARK_UNROLL
        for (int token = 0; token < TOKENS; ++token) {
            totals[token] = sink.totals[token];
        }
    }

    static void unpack_slice(panel rows, int n_blocks, group * groups) {
        recorder<Type> sink = { groups };
        DSPARK_LOOP
        for (int block = 0; block < n_blocks; ++block, rows = rows.after(BLOCK_BYTES)) {
            typename block_reader<Type>::block_words words;
            block_reader<Type>                       reader;
            reader.start(rows, words);
            reader.read_all();
            Type::unpack(rows, words, sink);
        }
    }

    // Adds a slice of a panel times a whole tile to `totals`.
    static void add_slice(const group * groups, int n_groups, const input * x, floats * totals) {
        tile<Type, TILE_TOKENS> sink = { x, {}, {} };
        DSPARK_UNROLL
        for (int token = 0; token < TILE_TOKENS; ++token) {
            sink.totals[token] = totals[token];
        }
        DSPARK_LOOP
        for (int i = 0; i < n_groups; ++i) {
            groups[i].replay(sink);
        }
        DSPARK_UNROLL
        for (int token = 0; token < TILE_TOKENS; ++token) {
            totals[token] = sink.totals[token];
        }
    }
};

}  // namespace dspark::lanes
