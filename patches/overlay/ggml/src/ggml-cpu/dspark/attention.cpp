// Attention that reads each key and value once for all the queries that share them.
//
// The columns that a run of tokens can see are cut into spans. A span's keys, then its values, are widened strip by
// strip into a small buffer, and all queries pass over each strip. Masked columns add exact zeros, so a query's result
// does not depend on the tokens after it.
#include "kernels.h"

#if DSPARK_SIMD

#    include "simd.h"

#    include <algorithm>
#    include <cmath>

namespace dspark {

using namespace simd;

namespace {

constexpr int      STRIP       = 2 * LANES;  // keys, or elements of the values, side by side in a strip
constexpr int      TURN        = 32;         // steps of a product between prefetches
constexpr uint16_t HALF_MASKED = 0xfc00;     // minus infinity

// A partial result is head_size weighted sums, then these two.
enum { PEAK, WEIGHT, PARTIAL_EXTRA = 16 };

int partial_size(const attention & a) {
    return a.head_size + PARTIAL_EXTRA;
}

int max_spans(const attention & a) {
    return (a.n_columns + SPAN_KEYS - 1) / SPAN_KEYS;
}

struct workspace {
    float *   queries;  // [query][head_size], scaled
    float *   scores;   // [query][SPAN_KEYS]
    float *   strip;    // [head_size or SPAN_KEYS][STRIP]
    float *   span;     // [query] partial results
    float *   total;    // [query] partial results
    int32_t * columns;  // those that the run can see
    size_t    n_bytes = 0;

    workspace(const attention & a, char * scratch) {
        const size_t n_queries = a.n_tokens * a.n_heads;
        const auto   take      = [&](auto *& pointer, size_t count) {
            pointer = scratch ? reinterpret_cast<decltype(+pointer)>(scratch + n_bytes) : nullptr;
            n_bytes += (count * sizeof(*pointer) + 63) / 64 * 64;
        };
        take(queries, n_queries * a.head_size);
        take(scores, n_queries * SPAN_KEYS);
        take(strip, std::max(a.head_size, SPAN_KEYS) * STRIP);
        take(span, n_queries * partial_size(a));
        take(total, n_queries * partial_size(a));
        take(columns, a.n_columns);
    }
};

// Cache rows that are needed soon. Fetched a few at a time between products, they arrive while the core is busy.
struct upcoming {
    const char * const * next;
    const char * const * end;
    int                  row_bytes;
    int                  per_turn = 0;

    DSPARK_INLINE void fetch(int n_rows) {
        for (; n_rows > 0 && next < end; --n_rows, ++next) {
            for (int line = 0; line < row_bytes; line += 64) {
                prefetch(*next + line);
            }
        }
    }
};

// out[row][0..STRIP) = the sum over i of left[row][i] * strip[i][0..STRIP)
template <int ROWS>
void multiply_tile(const float * left,
                   int           left_stride,
                   const float * strip,
                   int           depth,
                   float *       out,
                   int           out_stride,
                   upcoming &    ahead) {
    floats sums[ROWS][2];
    DSPARK_UNROLL
    for (int row = 0; row < ROWS; ++row) {
        sums[row][0] = sums[row][1] = splat(0.0f);
    }
    for (int turn = 0; turn < depth; turn += TURN) {
        ahead.fetch(ahead.per_turn);
        for (int i = turn, end = std::min(turn + TURN, depth); i < end; ++i) {
            const floats low  = load(strip + i * STRIP);
            const floats high = load(strip + i * STRIP + LANES);
            DSPARK_UNROLL
            for (int row = 0; row < ROWS; ++row) {
                const floats x = splat(left[row * left_stride + i]);
                sums[row][0]   = fma(x, low, sums[row][0]);
                sums[row][1]   = fma(x, high, sums[row][1]);
            }
        }
    }
    DSPARK_UNROLL
    for (int row = 0; row < ROWS; ++row) {
        store(out + row * out_stride, sums[row][0]);
        store(out + row * out_stride + LANES, sums[row][1]);
    }
}

void multiply_strip(const float * left,
                    int           left_stride,
                    int           n_rows,
                    const float * strip,
                    int           depth,
                    float *       out,
                    int           out_stride,
                    upcoming      ahead) {
    static constexpr decltype(&multiply_tile<1>) tiles[] = { multiply_tile<1>, multiply_tile<2>, multiply_tile<3>,
                                                             multiply_tile<4>, multiply_tile<5>, multiply_tile<6> };
    int                                          n_tiles = (n_rows + 5) / 6;
    const int                                    n_turns = n_tiles * ((depth + TURN - 1) / TURN);
    ahead.per_turn                                       = (ahead.end - ahead.next + n_turns - 1) / n_turns;

    // even tiles: one with few rows would wait on its own sums
    for (int row = 0; n_tiles > 0; --n_tiles) {
        const int rows = (n_rows - row) / n_tiles;
        tiles[rows - 1](left + row * left_stride, left_stride, strip, depth, out + row * out_stride, out_stride, ahead);
        row += rows;
    }
}

// Element i of STRIP keys becomes row i of the strip.
void transpose_keys(const char * const * keys, int head_size, float * strip) {
    for (int first = 0; first < STRIP; first += 8) {
        for (int i = 0; i < head_size; i += 16) {
            transpose_halves(keys + first, 2 * i, strip + i * STRIP + first, STRIP);
        }
    }
}

// Turns one query's scores into weights, and notes their peak and sum.
void weigh(float * scores, const float * mask, int n_scores, float * extra) {
    floats peaks = splat(-INFINITY);
    for (int i = 0; i < n_scores; i += LANES) {
        const floats masked = add(load(scores + i), load(mask + i));
        store(scores + i, masked);
        peaks = max(peaks, masked);
    }
    extra[PEAK] = std::max(max8(half_of(peaks, 0)), max8(half_of(peaks, HALVES - 1)));

    const floats peak = splat(extra[PEAK] == -INFINITY ? 0.0f : extra[PEAK]);
    floats       sums = splat(0.0f);
    for (int i = 0; i < n_scores; i += LANES) {
        const floats weights = exp_negative(sub(load(scores + i), peak));
        store(scores + i, weights);
        sums = add(sums, weights);
    }
    extra[WEIGHT] = 0.0f;
    for (int h = 0; h < HALVES; ++h) {
        extra[WEIGHT] += sum8(half_of(sums, h));
    }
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
    const float decay    = std::exp(-std::fabs(extra[PEAK] - span_extra[PEAK]));
    const float old_part = extra[PEAK] < span_extra[PEAK] ? decay : 1.0f;
    const float new_part = extra[PEAK] < span_extra[PEAK] ? 1.0f : decay;
    for (int i = 0; i < head_size; i += LANES) {
        store(total + i, fma(load(total + i), splat(old_part), mul(load(span + i), splat(new_part))));
    }
    extra[WEIGHT] = std::fma(extra[WEIGHT], old_part, span_extra[WEIGHT] * new_part);
    extra[PEAK]   = std::max(extra[PEAK], span_extra[PEAK]);
}

void write_output(const attention & a, int query, const float * total) {
    float *    out          = reinterpret_cast<float *>(a.outputs + query / a.n_heads * a.output_token_stride) +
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
        const auto continues = [&](int token) {
            const auto * seen =
                std::find_if(mask(token), mask(token) + a.n_columns, [](auto m) { return m != HALF_MASKED; });
            return seen != mask(token) + a.n_columns && mask(token - 1)[seen - mask(token)] != HALF_MASKED;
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
            for (int i = 0; i < a.head_size; i += LANES) {
                store(w.queries + query * a.head_size + i,
                      mul(load(reinterpret_cast<const float *>(source) + i), splat(a.scale)));
            }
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

        span_rows(const run & r, int span, const char * cache, size_t stride) :
            count(std::clamp(r.n_visible - span * SPAN_KEYS, 0, SPAN_KEYS)),
            row_bytes(2 * r.a.head_size) {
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

    void score_keys(const span_rows & keys, const span_rows & values) const {
        for (int key = 0; key < keys.count; key += STRIP) {
            transpose_keys(keys.rows + key, a.head_size, w.strip);
            multiply_strip(w.queries, a.head_size, n_queries(), w.strip, a.head_size, w.scores + key, SPAN_KEYS,
                           values.part(key, key + STRIP));
        }
    }

    void sum_values(const span_rows & values, const span_rows & next_keys, float * out) const {
        for (int i = 0; i < a.head_size; i += STRIP) {
            for (int key = 0; key < values.count; ++key) {
                for (int part = 0; part < STRIP; part += LANES) {
                    store(w.strip + key * STRIP + part,
                          widen_halves([&](int h) { return load128(values.rows[key] + 2 * (i + part + 8 * h)); }));
                }
            }
            multiply_strip(w.scores, SPAN_KEYS, n_queries(), w.strip, values.count, out + i, partial_size(a),
                           next_keys.part(i * SPAN_KEYS / a.head_size, (i + STRIP) * SPAN_KEYS / a.head_size));
        }
    }

    // Writes one partial result per query. `is_first` if this thread did not do the span before it.
    void attend_span(int span, bool is_first, float * out) const {
        const span_rows keys(*this, span, a.keys, a.key_stride);
        const span_rows values(*this, span, a.values, a.value_stride);
        const int       first    = span * SPAN_KEYS;
        const int       n_keys   = keys.count;
        const int       n_padded = (n_keys + STRIP - 1) / STRIP * STRIP;

        keys.part(0, is_first ? n_keys : 0).fetch(n_keys);
        score_keys(keys, values);
        for (int token = first_token, query = 0; token < end_token; ++token) {
            float bias[SPAN_KEYS];
            for (int key = 0; key < n_padded; ++key) {
                bias[key] = key < n_keys ? half_to_float(mask(token)[w.columns[first + key]]) : -INFINITY;
            }
            for (int head = 0; head < a.n_heads; ++head, ++query) {
                weigh(w.scores + query * SPAN_KEYS, bias, n_padded, out + query * partial_size(a) + a.head_size);
            }
        }
        sum_values(values, span_rows(*this, span + 1, a.keys, a.key_stride), out);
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
