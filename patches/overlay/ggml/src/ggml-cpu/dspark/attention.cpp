// Attention that reads each key and value once for all the queries that share them.
//
// The columns that a run of tokens can see are cut into spans. A span's keys and values are rounded to 16-bit words
// and laid out in strips, and all queries pass over each strip. Masked columns add exact zeros, so a query's result
// does not depend on the tokens after it.
#include "kernels.h"

#if DSPARK_SIMD

#    include "attention-tile.h"
#    include "attention-words.h"

#    include <algorithm>
#    include <cmath>

namespace dspark {

using namespace simd;

namespace {

constexpr uint16_t HALF_MASKED = 0xfc00;       // minus infinity
constexpr float    LOG2_E      = 1.44269504f;  // scores are kept as powers of 2

// A partial result is head_size weighted sums, then these two.
enum { PEAK, WEIGHT, PARTIAL_EXTRA = 16 };

int partial_size(const attention & a) {
    return a.head_size + PARTIAL_EXTRA;
}

int max_spans(const attention & a) {
    return (a.n_columns + SPAN_KEYS - 1) / SPAN_KEYS;
}

struct workspace {
    int32_t * queries;        // [query][head_size / 2] pairs of words
    float *   query_scales;   // [query]
    float *   scores;         // [query][SPAN_KEYS]
    int32_t * weights;        // [query][SPAN_KEYS / 2] pairs of words
    float *   weight_scales;  // [query]
    float *   rows;           // [STRIP][head_size], widened from the cache
    int32_t * key_pairs;      // [STRIP][head_size / 2]
    ints *    key_strip;      // [head_size / 2][2]
    ints *    value_strips;   // [head_size / STRIP][SPAN_KEYS / 2][2]
    float *   span;           // [query] partial results
    float *   total;          // [query] partial results
    int32_t * columns;        // those that the run can see
    size_t    n_bytes = 0;

    workspace(const attention & a, char * scratch) {
        const size_t n_queries = a.n_tokens * a.n_heads;
        const auto   take      = [&](auto *& pointer, size_t count) {
            pointer = scratch ? reinterpret_cast<decltype(+pointer)>(scratch + n_bytes) : nullptr;
            n_bytes += (count * sizeof(*pointer) + 63) / 64 * 64;
        };
        take(queries, n_queries * a.head_size / 2);
        take(query_scales, n_queries);
        take(scores, n_queries * SPAN_KEYS);
        take(weights, n_queries * SPAN_KEYS / 2);
        take(weight_scales, n_queries);
        take(rows, STRIP * a.head_size);
        take(key_pairs, STRIP * a.head_size / 2);
        take(key_strip, a.head_size);
        take(value_strips, a.head_size / STRIP * SPAN_KEYS);
        take(span, n_queries * partial_size(a));
        take(total, n_queries * partial_size(a));
        take(columns, a.n_columns);
    }
};

// Turns one query's dot products into scores, and returns the highest.
DSPARK_INLINE float score(float * scores, int count, float query_scale, const float * key_scales, const float * bias) {
    floats peaks = splat(-INFINITY);
    for (int i = 0; i < count; i += LANES) {
        const floats masked = fma(mul(load(scores + i), load(key_scales + i)), splat(query_scale), load(bias + i));
        store(scores + i, masked);
        peaks = max(peaks, masked);
    }
    return max_lanes(peaks);
}

// Turns scores into the weights of the values' words, and returns the softmax's denominator.
DSPARK_INLINE float weigh(float * scores, int count, float peak, const float * value_scales, float & sum_of_squares) {
    const floats top  = splat(peak == -INFINITY ? 0.0f : peak);
    floats       sums = splat(0.0f), squares = splat(0.0f);
    for (int i = 0; i < count; i += LANES) {
        const floats share  = exp2_negative(sub(load(scores + i), top));
        const floats weight = mul(share, load(value_scales + i));
        store(scores + i, weight);
        sums    = add(sums, share);
        squares = fma(weight, weight, squares);
    }
    sum_of_squares = sum_lanes(squares);
    return sum_lanes(sums);
}

void merge(float * total, const float * span, int head_size) {
    float *       extra      = total + head_size;
    const float * span_extra = span + head_size;
    if (span_extra[PEAK] == -INFINITY) {
        return;
    }
    if (extra[PEAK] == -INFINITY) {
        std::copy(span, span + head_size + WEIGHT + 1, total);
        return;
    }
    const float decay    = std::exp2(-std::fabs(extra[PEAK] - span_extra[PEAK]));
    const float old_part = extra[PEAK] < span_extra[PEAK] ? decay : 1.0f;
    const float new_part = extra[PEAK] < span_extra[PEAK] ? 1.0f : decay;
    for (int i = 0; i < head_size; i += LANES) {
        store(total + i, fma(load(total + i), splat(old_part), mul(load(span + i), splat(new_part))));
    }
    extra[WEIGHT] = std::fma(extra[WEIGHT], old_part, span_extra[WEIGHT] * new_part);
    extra[PEAK]   = std::max(extra[PEAK], span_extra[PEAK]);
}

void write_output(const attention & a, int query, const float * total) {
    float * out = reinterpret_cast<float *>(a.outputs + query / a.n_heads * a.output_token_stride) +
                  query % a.n_heads * a.head_size;
    const bool sees_nothing = total[a.head_size + PEAK] == -INFINITY;
    for (int i = 0; i < a.head_size; i += LANES) {
        store(out + i, sees_nothing ? splat(0.0f) : mul(load(total + i), splat(1.0f / total[a.head_size + WEIGHT])));
    }
}

// Consecutive tokens of one sequence.
struct run {
    const attention & a;
    const workspace & w;
    const int         first_token;
    int               end_token;
    int               n_visible = 0;

    run(const attention & a, const workspace & w, int first_token) : a(a), w(w), first_token(first_token) {
        // Replies to one prompt share its cells, but only a token's own sequence sees that token.
        const auto continues = [&](int token) {
            const uint16_t *own = mask(token), *previous = mask(token - 1);

            int first = 0, last = a.n_columns - 1;
            while (first < last && own[first] == HALF_MASKED) {
                ++first;
            }
            while (last > first && previous[last] == HALF_MASKED) {
                --last;
            }
            return previous[first] != HALF_MASKED && own[last] != HALF_MASKED;
        };
        for (end_token = first_token + 1; end_token < a.n_tokens && continues(end_token);) {
            ++end_token;
        }
        // the last token sees the most, so it usually settles a column
        for (int column = 0; column < a.n_columns; ++column) {
            for (int token = end_token - 1; token >= first_token; --token) {
                if (mask(token)[column] != HALF_MASKED) {
                    w.columns[n_visible++] = column;
                    break;
                }
            }
        }
        for (int query = 0; query < n_queries(); ++query) {
            const char * source = a.queries + (first_token + query / a.n_heads) * a.query_token_stride +
                                  query % a.n_heads * a.query_head_stride;
            const float * values = reinterpret_cast<const float *>(source);
            const auto    block  = [&](int first) {
                return [=](int i) {
                    return load(values + first + i);
                };
            };
            const rounding r(widen_row(block, a.head_size, w.rows), FULL_NORM);
            round_row(w.rows, a.head_size, r.inverse, w.queries + query * a.head_size / 2);
            w.query_scales[query] = r.scale * a.scale * LOG2_E;
        }
    }

    const uint16_t * mask(int token) const {
        return reinterpret_cast<const uint16_t *>(a.mask + token * a.mask_stride);
    }

    int first_query() const { return first_token * a.n_heads; }

    int n_queries() const { return (end_token - first_token) * a.n_heads; }

    int n_spans() const { return (n_visible + SPAN_KEYS - 1) / SPAN_KEYS; }

    // The rows of one span in the keys or the values. Past the last visible one, that one repeats.
    struct span_rows {
        const char * rows[SPAN_KEYS];
        int          count;
        int          row_bytes;

        span_rows(const run & r, int span, const char * cache, size_t stride, cache_type type) :
            count(std::clamp(r.n_visible - span * SPAN_KEYS, 0, SPAN_KEYS)),
            row_bytes(cache_row_bytes(type, r.a.head_size)) {
            for (int i = 0; i < count; ++i) {
                const int column = r.w.columns[span * SPAN_KEYS + i];
                rows[i]          = cache + (r.a.cells ? r.a.cells[column] : column) * stride;
            }
            std::fill(rows + count, rows + SPAN_KEYS, count > 0 ? rows[count - 1] : cache);
        }

        upcoming part(int begin, int end) const {
            return { rows + std::min(begin, count), rows + std::min(end, count), row_bytes };
        }
    };

    span_rows keys_of(int span) const { return { *this, span, a.keys, a.key_stride, a.key_type }; }

    // Fills w.scores with the dot products of the queries' and the keys' words.
    void multiply_keys(const span_rows & keys, const span_rows & values, float * scales) const {
        const int n_pairs = a.head_size / 2;
        for (int key = 0; key < keys.count; key += STRIP) {
            float inverses[STRIP];
            widen_rows(a.key_type, keys.rows + key, a.head_size, FULL_NORM, w.rows, scales + key, inverses);
            lay_out_keys(w.rows, inverses, a.head_size, w.key_pairs, w.key_strip);
            multiply_strip({ w.queries, n_pairs, nullptr, w.key_strip, n_pairs, w.scores + key, SPAN_KEYS },
                           n_queries(), values.part(key, key + STRIP));
        }
    }

    void round_values(const span_rows & values, float * scales) const {
        for (int key = 0; key < values.count; key += STRIP) {
            float inverses[STRIP];
            widen_rows(a.value_type, values.rows + key, a.head_size, VALUE_NORM, w.rows, scales + key, inverses);
            lay_out_values(w.rows, inverses, a.head_size, w.value_strips + key, SPAN_KEYS);
        }
    }

    // One token's mask over a span, padded with masked columns.
    void read_bias(int token, int span, int n_keys, float * bias) const {
        const int32_t * columns = w.columns + span * SPAN_KEYS;
        int             key     = 0;
        if (columns[n_keys - 1] - columns[0] == n_keys - 1) {
            for (const uint16_t * halves = mask(token) + columns[0]; key + LANES <= n_keys; key += LANES) {
                store(bias + key,
                      mul(widen_halves([&](int h) { return load128(halves + key + 8 * h); }), splat(LOG2_E)));
            }
        }
        for (; key < n_keys; ++key) {
            bias[key] = half_to_float(mask(token)[columns[key]]) * LOG2_E;
        }
        std::fill(bias + n_keys, bias + SPAN_KEYS, -INFINITY);
    }

    // Writes one partial result per query. `is_first` if this thread did not do the span before it.
    void attend_span(int span, bool is_first, float * out) const {
        const span_rows keys = keys_of(span), next_keys = keys_of(span + 1);
        const span_rows values(*this, span, a.values, a.value_stride, a.value_type);
        const int       n_padded = (keys.count + STRIP - 1) / STRIP * STRIP;
        const auto      extra    = [&](int query) {
            return out + query * partial_size(a) + a.head_size;
        };

        float key_scales[SPAN_KEYS], value_scales[SPAN_KEYS], bias[SPAN_KEYS];
        keys.part(0, is_first ? keys.count : 0).fetch(keys.count);
        multiply_keys(keys, values, key_scales);
        round_values(values, value_scales);

        // Each pass ends in a reduction, which overlaps with the next head's pass.
        for (int token = first_token, first = 0; token < end_token; ++token, first += a.n_heads) {
            read_bias(token, span, keys.count, bias);
            for (int query = first; query < first + a.n_heads; ++query) {
                extra(query)[PEAK] =
                    score(w.scores + query * SPAN_KEYS, n_padded, w.query_scales[query], key_scales, bias);
            }
            for (int query = first; query < first + a.n_heads; ++query) {
                extra(query)[WEIGHT] = weigh(w.scores + query * SPAN_KEYS, n_padded, extra(query)[PEAK], value_scales,
                                             w.weight_scales[query]);
            }
            for (int query = first; query < first + a.n_heads; ++query) {
                const rounding r(w.weight_scales[query], WEIGHT_NORM);
                round_row(w.scores + query * SPAN_KEYS, n_padded, r.inverse, w.weights + query * SPAN_KEYS / 2);
                w.weight_scales[query] = r.scale;
            }
        }
        for (int i = 0; i < a.head_size; i += STRIP) {
            multiply_strip({ w.weights, SPAN_KEYS / 2, w.weight_scales, w.value_strips + i / STRIP * SPAN_KEYS,
                             n_padded / 2, out + i, partial_size(a) },
                           n_queries(),
                           next_keys.part(i * SPAN_KEYS / a.head_size, (i + STRIP) * SPAN_KEYS / a.head_size));
        }
    }

    void clear(float * out) const {
        for (int query = 0; query < n_queries(); ++query) {
            out[query * partial_size(a) + a.head_size + PEAK] = -INFINITY;
        }
    }
};

// Partial results are laid out as [span][query].
float * partial_at(const attention & a, float * partials, int span, int query) {
    return partials + (static_cast<size_t>(span) * a.n_tokens * a.n_heads + query) * partial_size(a);
}

}  // namespace

size_t attention_scratch_bytes(const attention & a) {
    return workspace(a, nullptr).n_bytes;
}

size_t attention_partial_bytes(const attention & a) {
    return sizeof(float) * max_spans(a) * a.n_tokens * a.n_heads * partial_size(a);
}

void attend(const attention & a, char * scratch) {
    const workspace w(a, scratch);
    for (int token = 0; token < a.n_tokens;) {
        const run r(a, w, token);
        r.clear(w.total);
        for (int span = 0; span < r.n_spans(); ++span) {
            r.attend_span(span, span == 0, w.span);
            for (int query = 0; query < r.n_queries(); ++query) {
                merge(w.total + query * partial_size(a), w.span + query * partial_size(a), a.head_size);
            }
        }
        for (int query = 0; query < r.n_queries(); ++query) {
            write_output(a, r.first_query() + query, w.total + query * partial_size(a));
        }
        token = r.end_token;
    }
}

void attend_part(const attention & a, char * scratch, float * partials, int part, int n_parts) {
    const workspace w(a, scratch);
    for (int token = 0; token < a.n_tokens;) {
        const run r(a, w, token);
        const int first = r.n_spans() * part / n_parts;
        for (int span = first; span < r.n_spans() * (part + 1) / n_parts; ++span) {
            r.attend_span(span, span == first, partial_at(a, partials, span, r.first_query()));
        }
        for (int span = r.n_spans(); part == 0 && span < max_spans(a); ++span) {
            r.clear(partial_at(a, partials, span, r.first_query()));
        }
        token = r.end_token;
    }
}

void attend_merge(const attention & a, float * partials, int part, int n_parts) {
    const int n_queries = a.n_tokens * a.n_heads;
    for (int query = n_queries * part / n_parts; query < n_queries * (part + 1) / n_parts; ++query) {
        float * total = partial_at(a, partials, 0, query);
        for (int span = 1; span < max_spans(a); ++span) {
            merge(total, partial_at(a, partials, span, query), a.head_size);
        }
        write_output(a, query, total);
    }
}

}  // namespace dspark

#endif
