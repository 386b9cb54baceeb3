// Rounds queries, keys, values and weights to 16-bit words, whose products cost half of what floats' do on x86.
//
// Each row has its own scale, which sets the row's Euclidean norm. By the Cauchy-Schwarz inequality, no dot product
// can then overflow 32 bits, and a row with outliers keeps more precision than under a scale set by its largest value.
#pragma once

#include "attention-tile.h"
#include "kernels.h"

#include <cmath>

namespace dspark {

constexpr float FULL_NORM   = 32760.0f;  // of a query or a key
constexpr float VALUE_NORM  = 8190.0f;
constexpr float WEIGHT_NORM = 23000.0f;

// One element of a span's values has at most sqrt(SPAN_KEYS) times a value's norm. Rounding adds under 6 to the weights'.
static_assert(1.0 * SPAN_KEYS * VALUE_NORM * VALUE_NORM * (WEIGHT_NORM + 6) * (WEIGHT_NORM + 6) < 0x1p62);

constexpr int Q8_0_BYTES = 34;  // an F16 scale and 32 codes

inline int cache_row_bytes(cache_type type, int head_size) {
    return type == cache_type::f16 ? 2 * head_size : head_size / 32 * Q8_0_BYTES;
}

// A word is a value times `inverse`.
struct rounding {
    float scale, inverse;

    rounding(float sum_of_squares, float norm) :
        scale(std::sqrt(sum_of_squares) * (1.0f / norm)),
        inverse(sum_of_squares > 1e-34f ? 1.0f / scale : 0.0f) {}
};

// Stores a row and returns the sum of its squares. block(first)(i) is the vector at first + i, for i < 32.
template <typename Block> DSPARK_INLINE float widen_row(Block block, int count, float * out) {
    using namespace simd;

    floats squares[2] = { splat(0.0f), splat(0.0f) };
    for (int first = 0; first < count; first += 32) {
        const auto vector = block(first);
        DSPARK_UNROLL
        for (int i = 0; i < 32; i += LANES) {
            const floats v = vector(i);
            store(out + first + i, v);
            squares[i / LANES % 2] = fma(v, v, squares[i / LANES % 2]);
        }
    }
    return sum_lanes(add(squares[0], squares[1]));
}

// STRIP rows of the cache as floats, with the rounding that gives each this norm.
inline void widen_rows(cache_type           type,
                       const char * const * rows,
                       int                  head_size,
                       float                norm,
                       float *              out,
                       float *              scales,
                       float *              inverses) {
    using namespace simd;

    for (int k = 0; k < STRIP; ++k, out += head_size) {
        const char * row      = rows[k];
        const auto   from_f16 = [&](int first) {
            return [halves = row + 2 * first](int i) {
                return widen_halves([&](int h) { return load128(halves + 2 * (i + 8 * h)); });
            };
        };
        const auto from_q8_0 = [&](int first) {
            const char * block = row + first / 32 * Q8_0_BYTES;
            return [block, scale = splat(half_to_float(read<uint16_t>(block)))](int i) {
                return mul(widen_bytes(block + 2 + i), scale);
            };
        };
        const rounding r(
            type == cache_type::f16 ? widen_row(from_f16, head_size, out) : widen_row(from_q8_0, head_size, out), norm);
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

// Pair i of STRIP keys becomes row i of the strip.
inline void lay_out_keys(const float * keys,
                         const float * inverses,
                         int           head_size,
                         int32_t *     pairs,
                         simd::ints *  strip) {
    const char * rows[STRIP];
    for (int k = 0; k < STRIP; ++k, pairs += head_size / 2) {
        round_row(keys + k * head_size, head_size, inverses[k], pairs);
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

// STRIP values, paired as round_row() pairs their weights, become LANES rows of every strip.
inline void lay_out_values(const float * values,
                           const float * inverses,
                           int           head_size,
                           simd::ints *  strips,
                           int           strip_stride) {
    using namespace simd;

    for (int k = 0; k < LANES; ++k) {
        const float *first = values + k * head_size, *second = first + LANES * head_size;
        const float  first_inverse = inverses[k], second_inverse = inverses[k + LANES];
        ints *       row = strips + 2 * k;
        for (int i = 0; i < head_size; i += STRIP, row += strip_stride) {
            row[0] = word_columns(round_pairs(first + i, first_inverse, second + i, second_inverse));
            row[1] = word_columns(round_pairs(first + i + LANES, first_inverse, second + i + LANES, second_inverse));
        }
    }
}

}  // namespace dspark
