// Attention over an F16 cache. Queries, keys, values and weights are rounded to 16-bit words as they are read, since
// their products cost half of what floats' do on x86.
//
// Each row has its own scale, which sets the row's Euclidean norm. By the Cauchy-Schwarz inequality, no dot product
// can then overflow 32 bits, and a row with outliers keeps more precision than under a scale set by its largest value.
#pragma once

#include "attention.h"
#include "tile.h"

#include <cmath>

namespace dspark {

constexpr float FULL_NORM   = 32760.0f;  // of a query or a key
constexpr float VALUE_NORM  = 8190.0f;
constexpr float WEIGHT_NORM = 23000.0f;

// One element of a span's values has at most sqrt(SPAN_KEYS) times a value's norm. Rounding adds under 6 to the weights'.
static_assert(1.0 * SPAN_KEYS * VALUE_NORM * VALUE_NORM * (WEIGHT_NORM + 6) * (WEIGHT_NORM + 6) < 0x1p62);

// An integer is a value times `inverse`. A row of this size becomes one of the size `full`.
struct rounding {
    float scale, inverse;

    rounding(float size, float full) : scale(size * (1.0f / full)), inverse(size > 1e-17f ? 1.0f / scale : 0.0f) {}
};

// What a row was rounded with, and what its sums start from.
struct rounded_row {
    float   scale;
    int32_t start;
};

// Stores the vectors at 0, LANES, ... and returns their Euclidean norm.
template <typename Vector> DSPARK_INLINE float widen_row(Vector vector, int count, float * out) {
    using namespace simd;

    floats squares[2] = { splat(0.0f), splat(0.0f) };
    for (int first = 0; first < count; first += 32) {
        DSPARK_UNROLL
        for (int i = 0; i < 32; i += LANES) {
            const floats v = vector(first + i);
            store(out + first + i, v);
            squares[i / LANES % 2] = fma(v, v, squares[i / LANES % 2]);
        }
    }
    return std::sqrt(fold_sum(add(squares[0], squares[1])));
}

// STRIP rows of the cache as floats, with the rounding that gives each this norm.
inline void widen_rows(const char * const * rows,
                       int                  head_size,
                       float                norm,
                       float *              out,
                       float *              scales,
                       float *              inverses) {
    for (int k = 0; k < STRIP; ++k, out += head_size) {
        const auto vector = [row = rows[k]](int i) {
            return simd::widen_halves([&](int h) { return simd::load128(row + 2 * (i + 8 * h)); });
        };
        const rounding r(widen_row(vector, head_size, out), norm);
        scales[k]   = r.scale;
        inverses[k] = r.inverse;
    }
}

DSPARK_INLINE simd::ints round_pairs(const float * first,
                                     float         first_inverse,
                                     const float * second,
                                     float         second_inverse) {
    using namespace simd;

    return pair_words(as_ints(fma(load(first), splat(first_inverse), splat(ROUNDER))),
                      as_ints(fma(load(second), splat(second_inverse), splat(ROUNDER))));
}

// In each STRIP values, value i is paired with value i + LANES.
DSPARK_INLINE void round_row(const float * values, int count, float inverse, int32_t * pairs) {
    for (int i = 0; i < count; i += STRIP) {
        const simd::ints rounded = round_pairs(values + i, inverse, values + i + simd::LANES, inverse);
        memcpy(pairs + i / 2, &rounded, sizeof(rounded));
    }
}

// A form of keys says how a query is rounded, and how STRIP keys become a strip: one key in each lane.
// `spare` has room for 2 * STRIP rows of floats.
struct f16_keys {
    static constexpr int PACKED = 2;  // numbers in a lane

    static DSPARK_INLINE simd::ints add_dots(simd::ints sum, simd::ints keys, int32_t query) {
        return simd::add_word_dots(sum, keys, query);
    }

    static rounded_row round_query(const float * query, int head_size, float * spare, int32_t * out) {
        const rounding r(widen_row([&](int i) { return simd::load(query + i); }, head_size, spare), FULL_NORM);
        round_row(spare, head_size, r.inverse, out);
        return { r.scale, 0 };
    }

    static void lay_out(const char * const * keys, int head_size, float * spare, simd::ints * strip, float * scales) {
        float inverses[STRIP];
        widen_rows(keys, head_size, FULL_NORM, spare, scales, inverses);

        const char * rows[STRIP];
        int32_t *    pairs = reinterpret_cast<int32_t *>(spare + STRIP * head_size);
        for (int k = 0; k < STRIP; ++k, pairs += head_size / 2) {
            round_row(spare + k * head_size, head_size, inverses[k], pairs);
            rows[k] = reinterpret_cast<const char *>(pairs);
        }
        for (int half = 0; half < 2; ++half) {
            for (int pair = 0; pair < head_size / 2; pair += 4) {
                simd::ints columns[4];
                simd::transpose_words(rows + half * simd::LANES, 4 * pair, columns);
                DSPARK_UNROLL
                for (int i = 0; i < 4; ++i) {
                    strip[2 * (pair + i) + half] = simd::word_columns(columns[i]);
                }
            }
        }
    }
};

// A form of weights says how their size is measured, a vector at a time, and how they are rounded.
struct word_weights {
    static constexpr int PACKED = 2;

    static DSPARK_INLINE simd::floats measure(simd::floats so_far, simd::floats weights) {
        return simd::fma(weights, weights, so_far);
    }

    static DSPARK_INLINE rounding rounding_for(simd::floats measured) {
        return { std::sqrt(simd::fold_sum(measured)), WEIGHT_NORM };
    }

    // Returns what the sums start from.
    static DSPARK_INLINE int32_t round_weights(const float * weights, int count, float inverse, int32_t * out) {
        round_row(weights, count, inverse, out);
        return 0;
    }
};

// A form of values adds how PACKED * LANES of them become LANES rows of every strip, grouped as their weights are.
struct f16_values : word_weights {
    static DSPARK_INLINE simd::ints add_dots(simd::ints sum, simd::ints values, int32_t weights) {
        return simd::add_word_dots(sum, values, weights);
    }

    static void lay_out(const char * const * values,
                        int                  head_size,
                        float *              spare,
                        simd::ints *         strips,
                        float *              scales) {
        using namespace simd;

        float inverses[STRIP];
        widen_rows(values, head_size, VALUE_NORM, spare, scales, inverses);
        for (int k = 0; k < LANES; ++k) {
            const float *first = spare + k * head_size, *second = first + LANES * head_size;
            const float  first_inverse = inverses[k], second_inverse = inverses[k + LANES];
            ints *       row = strips + 2 * k;
            for (int i = 0; i < head_size; i += STRIP, row += 2 * SPAN_KEYS / PACKED) {
                row[0] = word_columns(round_pairs(first + i, first_inverse, second + i, second_inverse));
                row[1] =
                    word_columns(round_pairs(first + i + LANES, first_inverse, second + i + LANES, second_inverse));
            }
        }
    }
};

}  // namespace dspark
