// Attention over a Q8_0 cache, whose codes are multiplied as they are. f16.h explains the forms.
//
// We write all blocks of a head with one scale, so that a whole dot product stays an integer. The rows are still valid
// Q8_0. Those that something else wrote, such as an earlier engine, are rounded to one scale as they are read.
#pragma once

#include "f16.h"

#include <type_traits>

namespace dspark {

constexpr int Q8_0_BYTES = 34;  // an F16 scale and 32 codes

inline float largest_of(const float * values, int count) {
    using namespace simd;

    floats peaks = splat(0.0f);
    for (int i = 0; i < count; i += LANES) {
        peaks = max(peaks, as_floats(bit_and(as_ints(load(values + i)), splat32(0x7fffffff))));
    }
    return fold_max(peaks);
}

// Rounds 32 values, and leaves each in the low bits of its result.
DSPARK_INLINE void round32(const float * values, float inverse, int32_t * out) {
    using namespace simd;

    DSPARK_UNROLL
    for (int i = 0; i < 32; i += LANES) {
        const floats rounded = fma(load(values + i), splat(inverse), splat(ROUNDER));
        memcpy(out + i, &rounded, sizeof(rounded));
    }
}

// The rows and their scales. A row whose blocks have different scales is replaced by a copy in `spare`.
template <int COUNT> struct q8_rows {
    const char * rows[COUNT];

    q8_rows(const char * const * stored, int head_size, float * spare, float * scales) {
        using namespace simd;

        uint16_t halves[COUNT];
        for (int k = 0; k < COUNT; ++k) {
            rows[k] = stored[k];
            if (!has_one_scale(rows[k], head_size)) {
                rows[k] = with_one_scale(rows[k], head_size, spare, spare + head_size + k * head_size / 3);
            }
            halves[k] = read<uint16_t>(rows[k]);
        }
        for (int k = 0; k < COUNT; k += LANES) {
            store(scales + k, widen_halves([&](int h) { return load128(halves + k + 8 * h); }));
        }
    }

    static DSPARK_INLINE bool has_one_scale(const char * row, int head_size) {
        const auto differs = [row](int block) {
            return simd::read<uint16_t>(row + block * Q8_0_BYTES) ^ simd::read<uint16_t>(row);
        };
        if (head_size == 128) {  // the usual size is worth sparing the loop
            return !(differs(1) | differs(2) | differs(3));
        }
        int differences = 0;
        DSPARK_LOOP
        for (int block = 1; block < head_size / 32; ++block) {
            differences |= differs(block);
        }
        return !differences;
    }

    static const char * with_one_scale(const char * row, int head_size, float * widened, void * out) {
        using namespace simd;

        for (int i = 0; i < head_size; i += LANES) {
            const char * block = row + i / 32 * Q8_0_BYTES;
            store(widened + i, mul(widen_bytes(block + 2 + i % 32), splat(half_to_float(read<uint16_t>(block)))));
        }
        write_q8_0_head(widened, head_size, static_cast<char *>(out));
        return static_cast<const char *>(out);
    }
};

struct q8_keys {
    static constexpr int PACKED = simd::CODES_A_LANE;

    static DSPARK_INLINE simd::ints add_dots(simd::ints sum, simd::ints keys, int32_t query) {
        return simd::add_key_dots(sum, keys, query);
    }

    static rounded_row round_query(const float * query, int head_size, float *, int32_t * out) {
        using code = std::conditional_t<PACKED == 4, int8_t, int16_t>;

        const rounding r(largest_of(query, head_size), PACKED == 4 ? 127.0f : 4095.0f);
        int32_t        sum = 0;
        for (int first = 0; first < head_size; first += 32) {
            int32_t rounded[32];
            code    codes[32];
            round32(query + first, r.inverse, rounded);
            for (int i = 0; i < 32; ++i) {
                // as words, the even bytes of a lane of keys come before its odd ones
                codes[i] = static_cast<code>(rounded[PACKED == 4 ? i : i / 4 * 4 + i % 2 * 2 + i % 4 / 2]);
                sum += codes[i];
            }
            memcpy(out + first / PACKED, codes, sizeof(codes));
        }
        return { r.scale, -simd::KEY_OFFSET * sum };
    }

    static void lay_out(const char * const * stored, int head_size, float * spare, simd::ints * strip, float * scales) {
        using namespace simd;

        const q8_rows<STRIP> keys(stored, head_size, spare, scales);
        for (int half = 0; half < 2; ++half) {
            ints * out = strip + half;
            for (int first = 0; first < head_size; first += 16) {
                ints columns[4];
                transpose_words(keys.rows + half * LANES, first / 32 * Q8_0_BYTES + 2 + first % 32, columns);
                DSPARK_UNROLL
                for (int i = 0; i < 4; ++i, out += 8 / PACKED) {
                    const ints codes = KEY_OFFSET ? bit_xor(columns[i], splat8(-128)) : columns[i];
                    if constexpr (PACKED == 4) {
                        out[0] = codes;
                    } else {
                        out[0] = bit_and(codes, splat32(0x00ff00ff));
                        out[2] = bit_and(shift_right(codes, 8), splat32(0x00ff00ff));
                    }
                }
            }
        }
    }
};

// The largest weight of a span becomes 255.
struct byte_weights {
    static constexpr int PACKED = 4;

    static DSPARK_INLINE simd::floats measure(simd::floats so_far, simd::floats weights) {
        return simd::max(so_far, weights);
    }

    static DSPARK_INLINE rounding rounding_for(simd::floats measured) { return { simd::fold_max(measured), 255.0f }; }

    // In each 4 * LANES weights, a lane takes one from every vector.
    static DSPARK_INLINE int32_t round_weights(const float * weights, int count, float inverse, int32_t * out) {
        using namespace simd;

        const floats rounder = splat(0x1p23f);  // its bits lie in the top byte, which any of the shifts drops
        floats       sums    = splat(0.0f);
        for (int first = 0; first < count; first += PACKED * LANES) {
            ints packed = as_ints(rounder);
            DSPARK_UNROLL
            for (int i = 0; i < PACKED; ++i) {
                const floats rounded = fma(load(weights + first + i * LANES), splat(inverse), rounder);
                packed               = bit_xor(packed, i ? shift_left(as_ints(rounded), 8 * i) : as_ints(rounded));
                sums                 = add(sums, sub(rounded, rounder));
            }
            memcpy(out + first / PACKED, &packed, sizeof(packed));
        }
        return VALUE_OFFSET ? -VALUE_OFFSET * static_cast<int32_t>(fold_sum(sums)) : 0;
    }
};

struct q8_values : std::conditional_t<simd::CODES_A_LANE == 4, byte_weights, word_weights> {
    static DSPARK_INLINE simd::ints add_dots(simd::ints sum, simd::ints values, int32_t weights) {
        return simd::add_value_dots(sum, values, weights);
    }

    static void lay_out(const char * const * stored,
                        int                  head_size,
                        float *              spare,
                        simd::ints *         strips,
                        float *              scales) {
        using namespace simd;

        constexpr size_t STRIP_BYTES = 2 * SPAN_KEYS / PACKED * sizeof(ints);

        const q8_rows<PACKED * LANES> values(stored, head_size, spare, scales);
        for (int k = 0; k < LANES; ++k) {
            const char * group[PACKED];
            for (int i = 0; i < PACKED; ++i) {
                group[i] = values.rows[k + i * LANES];
            }
            char * out = reinterpret_cast<char *>(strips + 2 * k);
            for (int block = 0; block < head_size / 32; ++block, out += 32 / STRIP * STRIP_BYTES) {
                interleave_codes(group, block * Q8_0_BYTES + 2, [out](int i, auto eight) {
                    void * place                           = out + 8 * i / STRIP * STRIP_BYTES + 8 * i % STRIP * 4;
                    *static_cast<decltype(eight) *>(place) = eight;
                });
            }
        }
    }
};

}  // namespace dspark
