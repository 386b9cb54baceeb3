// The integer product at the heart of attention: rows of 16-bit pairs times a strip of columns.
#pragma once

#include "simd.h"

#include <algorithm>

namespace dspark {

constexpr int STRIP = 2 * simd::LANES;  // keys, or elements of the values, side by side in a strip

// Cache rows that are needed soon. Fetched a few at a time between products, they arrive while the core is busy.
struct upcoming {
    const char * const * next;
    const char * const * end;
    int                  row_bytes;
    int                  per_turn = 0;

    DSPARK_INLINE void fetch(int n_rows) {
        for (; n_rows > 0 && next < end; --n_rows, ++next) {
            for (int line = 0; line < row_bytes; line += 64) {
                simd::prefetch(*next + line);
            }
            simd::prefetch(*next + row_bytes - 1);  // Q8_0 rows start anywhere in a line
        }
    }
};

// out[row][0..STRIP) = scales[row] * the sum over i < depth of left[row][i] . strip[i][0..STRIP)
struct strip_product {
    const int32_t *    left;
    int                left_stride;
    const float *      scales;  // null for 1
    const simd::ints * strip;   // two vectors for each i
    int                depth;   // a multiple of TURN
    float *            out;
    int                out_stride;

    static constexpr int TURN = 8;  // steps between prefetches
};

template <int ROWS> void multiply_tile(const strip_product & product, int first_row, upcoming & ahead) {
    using namespace simd;

    const strip_product p             = product;  // or every store would make the compiler read its fields again
    const int32_t *     left          = p.left + first_row * p.left_stride;
    const ints *        strip         = p.strip;
    const int64_t       stride        = p.left_stride;
    ints                sums[ROWS][2] = {};
    for (int turn = 0; turn < p.depth; turn += p.TURN) {
        ahead.fetch(ahead.per_turn);
        DSPARK_UNROLL
        for (int i = 0; i < p.TURN; ++i, ++left, strip += 2) {
            ints columns[2] = { strip[0], strip[1] };
            pin(columns[0]);
            pin(columns[1]);
            DSPARK_UNROLL
            for (int k = 0; k < 2 * ROWS; ++k) {
                ints sum = add_word_dots(sums[k / 2][k % 2], columns[k % 2], left[k / 2 * stride]);
                pin(sum);
                sums[k / 2][k % 2] = sum;
            }
        }
    }
    DSPARK_UNROLL
    for (int k = 0; k < 2 * ROWS; ++k) {
        const int    row = first_row + k / 2;
        const floats sum = to_floats(sums[k / 2][k % 2]);
        store(p.out + row * p.out_stride + k % 2 * LANES, p.scales ? mul(sum, splat(p.scales[row])) : sum);
    }
}

inline void multiply_strip(const strip_product & p, int n_rows, upcoming ahead) {
    static constexpr decltype(&multiply_tile<1>) tiles[] = { multiply_tile<1>, multiply_tile<2>, multiply_tile<3>,
                                                             multiply_tile<4>, multiply_tile<5>, multiply_tile<6> };

    int       n_tiles = (n_rows + 5) / 6;
    const int n_turns = n_tiles * p.depth / p.TURN;
    ahead.per_turn    = (ahead.end - ahead.next + n_turns - 1) / n_turns;

    // even tiles: one with few rows would wait on its own sums
    for (int row = 0; n_tiles > 0; --n_tiles) {
        const int rows = (n_rows - row) / n_tiles;
        tiles[rows - 1](p, row, ahead);
        row += rows;
    }
}

}  // namespace dspark
