// The arithmetic of every product: a panel of rows times a tile of tokens.
//
// A run's dot product is an exact integer. The floats that follow are computed in one order, which only `tile` knows,
// whether the weights come straight from the file or were unpacked before.
#pragma once

#include "lanes.h"

namespace dspark::lanes {

// Prefetches as many bytes as one run of a panel holds. A longer burst of requests would stall.
template <typename Type> DSPARK_INLINE void prefetch_run(const char *& ahead) {
    constexpr int BYTES = LANES * Type::BLOCK_BYTES * RUN / Type::BLOCK_VALUES;
    DSPARK_UNROLL
    for (int line = 0; line < BYTES; line += 64) {
        prefetch(ahead + line);
    }
    ahead += BYTES;
}

// Transposes the codes of one block, a share at a time.
template <typename Type> struct block_reader {
    static constexpr int PIECES = Type::CODE_BYTES / 16, RUNS = Type::BLOCK_VALUES / RUN;

    using block_words = ints[4 * PIECES];

    panel  rows;
    ints * next;
    ints * end;

    DSPARK_INLINE void start(const panel & block, ints * words) {
        rows = block.after(Type::CODES_AT);
        next = words;
        end  = words + 4 * PIECES;
    }

    DSPARK_INLINE void read_piece() {
        load_codes(rows, next);
        rows = rows.after(16);
        next += 4;
    }

    DSPARK_INLINE void read_share() {
        if (PIECES % RUNS == 0 || next < end) {
            DSPARK_UNROLL
            for (int i = 0; i < (PIECES + RUNS - 1) / RUNS; ++i) {
                read_piece();
            }
        }
    }

    DSPARK_INLINE void read_all() {
        DSPARK_LOOP
        while (next < end) {
            read_piece();
        }
    }
};

// The sink that multiplies.
template <typename Type, int TOKENS> struct tile {
    const run_input * x;
    floats            totals[TOKENS];
    floats            group[TOKENS];  // the runs since the last scale

    template <int FIRST, int N, typename Codes, typename Finish> DSPARK_INLINE void dots(Codes codes, Finish finish) {
        const auto start = [&](int token, ints sum) {
            return Type::ZERO == 0 ? sum : add32(sum, splat32(x[token].starts[FIRST / 4]));
        };
        for_each_dot<Type::BITS, TOKENS, FIRST, N>(codes, x, start,
                                                   [&](int token, ints sum) { finish(token, to_floats(sum)); });
    }

    template <typename Codes> DSPARK_INLINE void run(Codes codes) {
        dots<0, 8>(codes, [&](int token, floats sum) {
            const floats scale = splat(x[token].scale);
            group[token]       = Type::GROUP_RUNS == 1 ? mul(sum, scale) : fma(sum, scale, group[token]);
        });
        x += TOKENS;
    }

    DSPARK_INLINE void scale(floats scale, floats offset) {
        DSPARK_UNROLL
        for (int token = 0; token < TOKENS; ++token) {
            totals[token] = fma(group[token], scale, totals[token]);
            group[token]  = splat(0.0f);
            if constexpr (Type::HAS_OFFSET) {
                totals[token] = fma(offset, splat(x[token - TOKENS].negated_sum), totals[token]);
            }
        }
    }

    template <typename Codes> DSPARK_INLINE void half_runs(Codes codes, floats first, floats second) {
        dots<0, 4>(codes, [&](int token, floats sum) {
            floats scaled = mul(sum, first);
            pin(scaled);
            group[token] = scaled;
        });
        dots<4, 4>(codes, [&](int token, floats sum) {
            totals[token] = fma(fma(sum, second, group[token]), splat(x[token].scale), totals[token]);
        });
        x += TOKENS;
    }
};

// A tile that reads the next block while it multiplies this one, so that the multiplier never waits for a transposition.
template <typename Type, int TOKENS> struct streaming_tile : tile<Type, TOKENS> {
    block_reader<Type> reader;
    const char *       ahead;

    template <typename Codes> DSPARK_INLINE void run(Codes codes) {
        tile<Type, TOKENS>::run(codes);
        prefetch_run<Type>(ahead);
        reader.read_share();
    }

    template <typename Codes> DSPARK_INLINE void half_runs(Codes codes, floats first, floats second) {
        tile<Type, TOKENS>::half_runs(codes, first, second);
        prefetch_run<Type>(ahead);
        reader.read_share();
    }
};

// A group of runs, unpacked for many tiles.
template <typename Type> struct unpacked_group {
    ints   codes[Type::GROUP_RUNS][8];
    floats scales[2];

    template <typename Sink> DSPARK_INLINE void replay(Sink & sink) const {
        if constexpr (Type::HALF_RUNS) {
            sink.half_runs([&](int step) { return codes[0][step]; }, scales[0], scales[1]);
        } else {
            DSPARK_UNROLL
            for (int run = 0; run < Type::GROUP_RUNS; ++run) {
                sink.run([&](int step) { return codes[run][step]; });
            }
            sink.scale(scales[0], scales[1]);
        }
    }
};

// The sink that fills such groups.
template <typename Type> struct recorder {
    unpacked_group<Type> * next;
    int                    n_runs = 0;

    template <typename Codes> DSPARK_INLINE void run(Codes codes) {
        DSPARK_UNROLL
        for (int step = 0; step < 8; ++step) {
            next->codes[n_runs][step] = codes(step);
        }
        ++n_runs;
    }

    DSPARK_INLINE void scale(floats scale, floats offset) {
        next->scales[0] = scale;
        next->scales[1] = offset;
        ++next;
        n_runs = 0;
    }

    template <typename Codes> DSPARK_INLINE void half_runs(Codes codes, floats first, floats second) {
        run(codes);
        scale(first, second);
    }
};

}  // namespace dspark::lanes
