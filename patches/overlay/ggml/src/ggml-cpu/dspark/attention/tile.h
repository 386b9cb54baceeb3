// The integer product at the heart of attention: rows of queries or weights times a strip of keys or values.
#pragma once

#include "vectors.h"

#include <algorithm>
#include <array>
#include <utility>

namespace dspark {

constexpr int STRIP        = 2 * simd::LANES;  // keys, or elements of the values, side by side in a strip
constexpr int TILE_QUERIES = simd::LANES == 16 ? 8 : 6;
constexpr int TURN         = 8;                // steps between prefetches

// Cache rows that are needed soon. Fetched a few at a time between products, they arrive while the core is busy.
struct upcoming {
    const char * const * next;
    const char * const * end;
    int                  row_bytes;
    int                  per_turn;

    DSPARK_INLINE void fetch(int n_rows) {
        for (; n_rows > 0 && next < end; --n_rows, ++next) {
            for (int line = 0; line < row_bytes; line += 64) {
                simd::prefetch(*next + line);
            }
            simd::prefetch(*next + row_bytes - 1);  // Q8_0 rows start anywhere in a line
        }
    }
};

// sums[row][0..STRIP) = starts[row] + the sum over i < depth of left[row][i] . strip[i][0..STRIP)
struct strip_product {
    const int32_t *    left;
    int                left_stride;
    const int32_t *    starts;
    const simd::ints * strip;  // two vectors for each i
    int                depth;  // a multiple of TURN
};

// Calls finish(row, first column, sums) for each vector of the results. Form::add_dots() is the product of one lane.
template <typename Form, int ROWS, typename Finish>
void multiply_tile(const strip_product & p, int first_row, upcoming & ahead, const Finish & finish_outside) {
    using namespace simd;

    const int64_t   stride = p.left_stride;
    const int32_t * left   = p.left + first_row * stride;
    const ints *    strip  = p.strip;
    ints            sums[ROWS][2];
    DSPARK_UNROLL
    for (int row = 0; row < ROWS; ++row) {
        sums[row][0] = sums[row][1] = splat32(p.starts[first_row + row]);
    }
    for (int turn = p.depth / TURN; turn > 0; --turn) {
        ahead.fetch(ahead.per_turn);
        DSPARK_UNROLL
        for (int i = 0; i < TURN; ++i, ++left, strip += 2) {
            ints columns[2] = { strip[0], strip[1] };
            pin(columns[0]);
            pin(columns[1]);
            DSPARK_UNROLL
            for (int k = 0; k < 2 * ROWS; ++k) {
                ints sum = Form::add_dots(sums[k / 2][k % 2], columns[k % 2], left[k / 2 * stride]);
                pin(sum);
                sums[k / 2][k % 2] = sum;
            }
        }
    }
    const Finish finish = finish_outside;  // or every store would make the compiler read its fields again
    DSPARK_UNROLL
    for (int k = 0; k < 2 * ROWS; ++k) {
        finish(first_row + k / 2, k % 2 * LANES, to_floats(sums[k / 2][k % 2]));
    }
}

template <typename Form, typename Finish, int... ROWS> constexpr auto tiles_of(std::integer_sequence<int, ROWS...>) {
    return std::array{ multiply_tile<Form, ROWS + 1, Finish>... };
}

constexpr int count_tiles(int n_rows) {
    return (n_rows + TILE_QUERIES - 1) / TILE_QUERIES;
}

template <typename Form, typename Finish>
void multiply_strip(const strip_product & p, int n_rows, upcoming & ahead, const Finish & finish) {
    static constexpr auto tiles = tiles_of<Form, Finish>(std::make_integer_sequence<int, TILE_QUERIES>());

    // even tiles: one with few rows would wait on its own sums
    for (int row = 0, n_tiles = count_tiles(n_rows); n_tiles > 0; --n_tiles) {
        const int rows = (n_rows - row) / n_tiles;
        tiles[rows - 1](p, row, ahead, finish);
        row += rows;
    }
}

}  // namespace dspark
