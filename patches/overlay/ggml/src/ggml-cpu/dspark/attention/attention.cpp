// Attention that reads each key and value once for all the queries that share them.
//
// The columns that a run of tokens can see are cut into spans. A span's keys and values are laid out in strips of
// integers, and all queries pass over each strip. Masked columns add exact zeros, so a query's result does not depend
// on the tokens after it.
#include "attention.h"

#include "../kernels.h"

#if DSPARK_SIMD

#    include "q8.h"

#    include <algorithm>
#    include <cmath>
#    include <numeric>

namespace dspark {

using namespace simd;

namespace {

constexpr uint16_t HALF_MASKED   = 0xfc00;       // minus infinity
constexpr float    LOG2_E        = 1.44269504f;  // scores are kept as powers of 2
constexpr float    NO_PEAK       = -1e30f;       // finite, so that it can be subtracted from itself
constexpr float    LEAST_SCALE   = 1e-30f;       // of a query, since a mask is divided by it
constexpr int      SEGMENT_SPANS = SEGMENT_KEYS / SPAN_KEYS;
constexpr int      KEY_PADDING   = 4 * LANES;    // whole strips of keys, and whole groups of weights
constexpr int      BLOCK_QUERIES = 48;           // pass over a span together, so that their scores stay in the L1 cache

// These follow a partial result's sums. The weight is 0 if the query sees nothing there.
enum { PEAK, WEIGHT };

struct workspace {
    int32_t * queries;       // [query][head_size / 2], rounded
    float *   query_scales;  // [query]
    int32_t * query_starts;  // [query]
    float *   scores;        // [BLOCK_QUERIES][SPAN_KEYS]
    int32_t * weights;       // [BLOCK_QUERIES][SPAN_KEYS / 2], rounded
    float *   spare;         // for the forms of keys and values
    ints *    key_strips;    // [SPAN_KEYS / STRIP][head_size / PACKED][2]
    ints *    value_strips;  // [head_size / STRIP][SPAN_KEYS / PACKED][2]
    float *   segment;       // [query] partial results
    float *   total;         // [query] partial results
    int32_t * columns;       // those that the run can see
    int32_t * open_ends;     // [token] where the columns end that are known to have a mask of 0
    size_t    n_bytes = 0;

    workspace(const attention & a, char * scratch) {
        const size_t n_queries = a.n_tokens * a.n_heads;
        const auto   take      = [&](auto *& pointer, size_t count) {
            pointer = scratch ? reinterpret_cast<decltype(+pointer)>(scratch + n_bytes) : nullptr;
            n_bytes += (count * sizeof(*pointer) + 63) / 64 * 64;
        };
        take(queries, n_queries * a.head_size / 2);
        take(query_scales, n_queries);
        take(query_starts, n_queries);
        take(scores, BLOCK_QUERIES * SPAN_KEYS);
        take(weights, BLOCK_QUERIES * SPAN_KEYS / 2);
        take(spare, 2 * STRIP * a.head_size);
        take(key_strips, SPAN_KEYS / STRIP * a.head_size);
        take(value_strips, a.head_size / STRIP * SPAN_KEYS);
        take(segment, a.segment_floats());
        take(total, a.segment_floats());
        take(columns, a.n_columns);
        take(open_ends, a.n_tokens);
    }
};

void merge(float * total, const float * segment, int head_size) {
    float *       extra         = total + head_size;
    const float * segment_extra = segment + head_size;
    if (segment_extra[WEIGHT] == 0.0f) {
        return;
    }
    const float decay    = std::exp2(std::max(-64.0f, -std::fabs(extra[PEAK] - segment_extra[PEAK])));
    const float old_part = extra[PEAK] < segment_extra[PEAK] ? decay : 1.0f;
    const float new_part = extra[PEAK] < segment_extra[PEAK] ? 1.0f : decay;
    for (int i = 0; i < head_size; i += LANES) {
        store(total + i, fma(load(total + i), splat(old_part), mul(load(segment + i), splat(new_part))));
    }
    extra[WEIGHT] = std::fma(extra[WEIGHT], old_part, segment_extra[WEIGHT] * new_part);
    extra[PEAK]   = std::max(extra[PEAK], segment_extra[PEAK]);
}

void write_output(const attention & a, int query, const float * total) {
    float *     out     = reinterpret_cast<float *>(a.outputs + query / a.n_heads * a.output_token_stride) +
                          query % a.n_heads * a.head_size;
    const float weight  = total[a.head_size + WEIGHT];
    const float inverse = weight == 0.0f ? 0.0f : 1.0f / weight;
    for (int first = 0; first < a.head_size; first += 4) {
        float four[4];
        memcpy(four, total + (a.values.type == cache_type::q8_0 ? lane_of_code(first) : first), sizeof(four));
        for (int i = 0; i < 4; ++i) {
            out[first + i] = four[i] * inverse;
        }
    }
}

// Consecutive tokens of one sequence, and the columns that they see.
struct run {
    const attention & a;
    const workspace & w;
    const int         first_token;
    int               end_token;
    int               n_visible = 0;

    // Columns after the segment `end_segment` are left out.
    run(const attention & a, const workspace & w, int first_token, int end_segment) :
        a(a),
        w(w),
        first_token(first_token),
        end_token(first_token + 1) {
        while (end_token < a.n_tokens && continues(end_token)) {
            ++end_token;
        }
        list_columns(end_segment * SEGMENT_KEYS);
        std::fill(w.open_ends + first_token, w.open_ends + end_token, 0);
    }

    const uint16_t * mask(int token) const {
        return reinterpret_cast<const uint16_t *>(a.mask + token * a.mask_stride);
    }

    // Replies to one prompt share its cells, but only a token's own sequence sees that token.
    bool continues(int token) const {
        const uint16_t *own = mask(token), *previous = mask(token - 1);

        int first = 0, last = a.n_columns - 1;
        while (first < last && own[first] == HALF_MASKED) {
            ++first;
        }
        while (last > first && previous[last] == HALF_MASKED) {
            --last;
        }
        return previous[first] != HALF_MASKED && own[last] != HALF_MASKED;
    }

    static constexpr int STEP = 64;  // columns whose mask is looked at together

    bool is_open_step(int token, int first) const {
        if (first + STEP > a.n_columns) {
            return false;
        }
        uint64_t bits = 0;
        for (int i = 0; i < STEP; i += 4) {
            bits |= read<uint64_t>(mask(token) + first + i);
        }
        return bits == 0;
    }

    // The last token sees the most, so it usually settles many columns at once.
    void list_columns(int most) {
        int count = 0;
        for (int first = 0; first < a.n_columns && count < most; first += STEP) {
            const int end = std::min(first + STEP, a.n_columns);
            if (is_open_step(end_token - 1, first)) {
                std::iota(w.columns + count, w.columns + count + STEP, first);
                count += STEP;
                continue;
            }
            uint16_t seen[STEP] = {};
            for (int token = first_token; token < end_token; ++token) {
                for (int column = first; column < end; ++column) {
                    seen[column - first] |= mask(token)[column] ^ HALF_MASKED;
                }
            }
            for (int column = first; column < end; ++column) {
                if (seen[column - first]) {
                    w.columns[count++] = column;
                }
            }
        }
        n_visible = std::min(count, most);
    }

    int first_query() const { return first_token * a.n_heads; }

    int n_queries() const { return (end_token - first_token) * a.n_heads; }

    int n_keys(int span) const { return std::clamp(n_visible - span * SPAN_KEYS, 0, SPAN_KEYS); }

    // Whether the span is full, and one token sees all of it as it is, which is true of nearly all. Spans are asked about
    // in order. The mask is read well ahead, as the rows of many tokens would not stream from memory together.
    bool is_open(int token, int span) const {
        if (n_keys(span) < SPAN_KEYS) {
            return false;
        }
        const int first = w.columns[span * SPAN_KEYS], last = w.columns[(span + 1) * SPAN_KEYS - 1];
        int32_t & end = w.open_ends[token];
        if (end <= last) {
            for (end = first; end <= w.columns[n_visible - 1] && is_open_step(token, end);) {
                end += STEP;
            }
        }
        return last < end;
    }

    // One token's mask over a span, padded with masked columns.
    void read_bias(int token, int span, float * bias) const {
        const int32_t * columns = w.columns + span * SPAN_KEYS;
        const int       count   = n_keys(span);
        int             key     = 0;
        if (columns[count - 1] - columns[0] == count - 1) {
            for (const uint16_t * halves = mask(token) + columns[0]; key + LANES <= count; key += LANES) {
                store(bias + key,
                      mul(widen_halves([&](int h) { return load128(halves + key + 8 * h); }), splat(LOG2_E)));
            }
        }
        for (; key < count; ++key) {
            bias[key] = half_to_float(mask(token)[columns[key]]) * LOG2_E;
        }
        std::fill(bias + count, bias + SPAN_KEYS, -INFINITY);
    }
};

// The rows of one span in the keys or the values. Past the last visible one, that one repeats.
struct span_rows {
    const char * rows[SPAN_KEYS];
    int          count;
    int          row_bytes;

    void find(const run & r, int span, const cache_view & cache) {
        const int32_t *columns = r.w.columns + span * SPAN_KEYS, *cells = r.a.cells;
        const uint32_t last_cell         = r.a.n_cells - 1;
        const auto [first, stride, type] = cache;

        const int n_keys = r.n_keys(span);
        for (int i = 0; i < n_keys; ++i) {
            rows[i] = first + std::min<uint32_t>(cells ? cells[columns[i]] : columns[i], last_cell) * stride;
        }
        std::fill(rows + n_keys, rows + SPAN_KEYS, n_keys > 0 ? rows[n_keys - 1] : first);
        count     = n_keys;
        row_bytes = type == cache_type::f16 ? 2 * r.a.head_size : r.a.head_size / 32 * Q8_0_BYTES;
    }

    upcoming over(int n_turns) const { return { rows, rows + count, row_bytes, (count + n_turns - 1) / n_turns }; }
};

struct store_scores {
    float *       scores;
    const float * key_scales;

    DSPARK_INLINE void operator()(int query, int key, floats dots) const {
        store(scores + query * SPAN_KEYS + key, mul(dots, load(key_scales + key)));
    }
};

struct add_to_sums {
    float *       sums;
    int           stride;
    const float * decays;
    const float * weight_scales;

    DSPARK_INLINE void operator()(int query, int i, floats dots) const {
        float * at = sums + query * stride + i;
        store(at, fma(dots, splat(weight_scales[query]), mul(load(at), splat(decays[query]))));
    }
};

// Sums a run's segments, from `first_segment` on and in order.
template <typename Keys, typename Values> class summer {
  public:
    summer(const run & r, int first_segment) : r(r), a(r.a), w(r.w), span(first_segment * SEGMENT_SPANS) {
        find_rows(span);
        keys[span % 2].over(1).fetch(SPAN_KEYS);
        for (int query = 0; query < r.n_queries(); ++query) {
            const char *      source  = a.queries + (r.first_token + query / a.n_heads) * a.query_token_stride +
                                        query % a.n_heads * a.query_head_stride;
            const rounded_row rounded = Keys::round_query(reinterpret_cast<const float *>(source), a.head_size, w.spare,
                                                          w.queries + query * key_depth());
            w.query_scales[query]     = std::max(rounded.scale * a.scale * LOG2_E, LEAST_SCALE);
            w.query_starts[query]     = rounded.start;
        }
        values[span % 2].over(1).fetch(SPAN_KEYS);
    }

    // Writes one partial result per query.
    void sum_segment(float * out) {
        std::fill_n(out, r.n_queries() * a.partial_floats(), 0.0f);
        for (int query = 0; query < r.n_queries(); ++query) {
            out[query * a.partial_floats() + a.head_size + PEAK] = NO_PEAK;
        }
        for (const int end = span + SEGMENT_SPANS; span < end && r.n_keys(span) > 0; ++span) {
            add_span(out);
        }
    }

  private:
    const run &       r;
    const attention & a;
    const workspace & w;

    int       span;
    int       n_padded = 0;        // of its keys
    span_rows keys[2], values[2];  // of this span and the next

    alignas(64) float key_scales[SPAN_KEYS];
    alignas(64) float value_scales[SPAN_KEYS];

    // For each query of a block: what its earlier sums shrink by, and how its weights were rounded.
    alignas(64) float decays[BLOCK_QUERIES] = {};
    float   weight_scales[BLOCK_QUERIES];
    int32_t weight_starts[BLOCK_QUERIES];

    int key_depth() const { return a.head_size / Keys::PACKED; }

    void find_rows(int index) {
        keys[index % 2].find(r, index, a.keys);
        values[index % 2].find(r, index, a.values);
    }

    void add_span(float * out) {
        constexpr int VALUE_DEPTH = SPAN_KEYS / Values::PACKED;

        n_padded = (r.n_keys(span) + KEY_PADDING - 1) / KEY_PADDING * KEY_PADDING;
        for (int key = 0; key < n_padded; key += STRIP) {
            Keys::lay_out(keys[span % 2].rows + key, a.head_size, w.spare, w.key_strips + key / LANES * key_depth(),
                          key_scales + key);
        }
        for (int key = 0; key < n_padded; key += Values::PACKED * LANES) {
            Values::lay_out(values[span % 2].rows + key, a.head_size, w.spare,
                            w.value_strips + 2 * key / Values::PACKED, value_scales + key);
        }

        find_rows(span + 1);
        const int n_steps     = count_tiles(r.n_queries()) * SPAN_KEYS * a.head_size / STRIP;
        upcoming  next_keys   = keys[(span + 1) % 2].over(n_steps / Keys::PACKED / TURN);
        upcoming  next_values = values[(span + 1) % 2].over(n_steps / Values::PACKED / TURN);

        for (int first = 0; first < r.n_queries(); first += BLOCK_QUERIES) {
            const int count    = std::min(BLOCK_QUERIES, r.n_queries() - first);
            float *   partials = out + first * a.partial_floats();
            for (int key = 0; key < n_padded; key += STRIP) {
                multiply_strip<Keys>({ w.queries + first * key_depth(), key_depth(), w.query_starts + first,
                                       w.key_strips + key / LANES * key_depth(), key_depth() },
                                     count, next_keys, store_scores{ w.scores + key, key_scales + key });
            }
            find_peaks(first, count, partials + a.head_size);
            weigh(first, count, partials + a.head_size);
            for (int i = 0; i < a.head_size; i += STRIP) {
                multiply_strip<Values>({ w.weights, VALUE_DEPTH, weight_starts,
                                         w.value_strips + i / LANES * VALUE_DEPTH, n_padded / Values::PACKED },
                                       count, next_values,
                                       add_to_sums{ partials + i, a.partial_floats(), decays, weight_scales });
            }
        }
    }

    // Masks the scores, which still lack their query's scale, and raises each query's peak to the highest.
    void find_peaks(int first, int count, float * extras) {
        alignas(64) float bias[SPAN_KEYS];

        const int n_keys = n_padded, stride = a.partial_floats();
        float *   scores  = w.scores;
        bool      is_open = true;
        for (int query = 0, token_end = 0; query < count; ++query, scores += SPAN_KEYS, extras += stride) {
            if (query == token_end) {
                const int token = (first + query) / a.n_heads;
                is_open         = r.is_open(r.first_token + token, span);
                if (!is_open) {
                    r.read_bias(r.first_token + token, span, bias);
                }
                token_end = (token + 1) * a.n_heads - first;
            }
            const float scale = w.query_scales[first + query];
            for (int i = 0; !is_open && i < n_keys; i += LANES) {
                store(scores + i, fma(load(bias + i), splat(1.0f / scale), load(scores + i)));
            }
            floats peaks = splat(-INFINITY);
            for (const float * s = scores; s < scores + n_keys; s += KEY_PADDING) {
                peaks = max(peaks, max(max(load(s), load(s + LANES)), max(load(s + 2 * LANES), load(s + 3 * LANES))));
            }
            const float old = extras[PEAK], peak = std::max(old, fold_max(peaks) * scale);
            extras[PEAK]  = peak;
            decays[query] = old - peak;
        }
        for (int query = 0; query < count; query += LANES) {
            floats some[] = { load(decays + query) };
            exp2_negative(some);
            store(decays + query, some[0]);
        }
    }

    // Turns the scores into the rounded weights of the values' integers, and adds to the softmax's denominators.
    void weigh(int first, int count, float * extras) {
        constexpr int VECTORS = KEY_PADDING / LANES;

        floats all_sums[BLOCK_QUERIES], all_sizes[BLOCK_QUERIES];
        float  inverses[BLOCK_QUERIES];

        const int n_keys = n_padded, stride = a.partial_floats();
        float *   scores = w.scores;
        for (int query = 0; query < count; ++query, scores += SPAN_KEYS) {
            const floats scale     = splat(w.query_scales[first + query]),
                         less_peak = splat(-extras[query * stride + PEAK]);
            floats       sums = splat(0.0f), sizes = splat(0.0f);
            for (int key = 0; key < n_keys; key += KEY_PADDING) {
                floats shares[VECTORS];
                DSPARK_UNROLL
                for (int i = 0; i < VECTORS; ++i) {
                    shares[i] = fma(load(scores + key + i * LANES), scale, less_peak);
                }
                exp2_negative(shares);
                DSPARK_UNROLL
                for (int i = 0; i < VECTORS; ++i) {
                    const floats weights = mul(shares[i], load(value_scales + key + i * LANES));
                    store(scores + key + i * LANES, weights);
                    sums  = add(sums, shares[i]);
                    sizes = Values::measure(sizes, weights);
                }
            }
            all_sums[query]  = sums;
            all_sizes[query] = sizes;
        }
        for (int query = 0; query < count; ++query, extras += stride) {
            const rounding rounded = Values::rounding_for(all_sizes[query]);
            extras[WEIGHT]         = std::fma(extras[WEIGHT], decays[query], fold_sum(all_sums[query]));
            weight_scales[query]   = rounded.scale;
            inverses[query]        = rounded.inverse;
        }
        for (int query = 0; query < count; ++query) {
            weight_starts[query] = Values::round_weights(w.scores + query * SPAN_KEYS, n_keys, inverses[query],
                                                         w.weights + query * SPAN_KEYS / Values::PACKED);
        }
    }
};

// With `partials`, each segment is kept. Without, they are merged into the outputs.
template <typename Keys, typename Values>
void attend_runs(const attention & a, const workspace & w, int begin, int end, float * partials) {
    const int size = a.partial_floats();
    for (int token = 0; token < a.n_tokens;) {
        const run            r(a, w, token, end);
        summer<Keys, Values> sums(r, begin);
        token = r.end_token;
        if (partials) {
            for (int segment = 0; segment < end - begin; ++segment) {
                sums.sum_segment(partials + segment * a.segment_floats() + r.first_query() * size);
            }
            continue;
        }
        sums.sum_segment(w.total);
        for (int first = SEGMENT_KEYS; first < r.n_visible; first += SEGMENT_KEYS) {
            sums.sum_segment(w.segment);
            for (int query = 0; query < r.n_queries(); ++query) {
                merge(w.total + query * size, w.segment + query * size, a.head_size);
            }
        }
        for (int query = 0; query < r.n_queries(); ++query) {
            write_output(a, r.first_query() + query, w.total + query * size);
        }
    }
}

template <int DISTANCE> DSPARK_INLINE floats butterfly(floats v) {
    float signs[LANES];
    DSPARK_UNROLL
    for (int i = 0; i < LANES; ++i) {
        signs[i] = i & DISTANCE ? -1.0f : 1.0f;
    }
    return fma(v, load(signs), swap_lanes<DISTANCE>(v));
}

}  // namespace

size_t attention_scratch_bytes(const attention & a) {
    return workspace(a, nullptr).n_bytes;
}

void attend_segments(const attention & a, char * scratch, int begin, int end, float * partials) {
    static constexpr decltype(&attend_runs<f16_keys, f16_values>) by_types[2][2] = {
        { attend_runs<f16_keys, f16_values>, attend_runs<f16_keys, q8_values> },
        { attend_runs<q8_keys,  f16_values>, attend_runs<q8_keys,  q8_values> },
    };
    by_types[a.keys.type == cache_type::q8_0][a.values.type == cache_type::q8_0](a, workspace(a, scratch), begin, end,
                                                                                 partials);
}

void attend(const attention & a, char * scratch) {
    attend_segments(a, scratch, 0, a.n_segments(), nullptr);
}

void merge_segments(const attention & a, float * partials, int first_query, int end_query) {
    const int size = a.partial_floats();
    for (int segment = 1; segment < a.n_segments(); ++segment) {
        for (int query = first_query; query < end_query; ++query) {
            merge(partials + query * size, partials + segment * a.segment_floats() + query * size, a.head_size);
        }
    }
    for (int query = first_query; query < end_query; ++query) {
        write_output(a, query, partials + query * size);
    }
}

void write_q8_0_head(const float * values, int head_size, char * row) {
    const float largest = largest_of(values, head_size);
    uint16_t    scale   = float_to_half(largest / 127.0f);
    if (half_to_float(scale) * 127.25f < largest) {  // the smallest F16 numbers lie far apart
        ++scale;
    }
    const float inverse = scale ? 1.0f / half_to_float(scale) : 0.0f;
    for (int first = 0; first < head_size; first += 32, row += Q8_0_BYTES) {
        int32_t rounded[32];
        round32(values + first, inverse, rounded);
        memcpy(row, &scale, sizeof(scale));
        for (int i = 0; i < 32; ++i) {
            row[2 + i] = static_cast<char>(rounded[i]);
        }
    }
}

void hadamard(const float * values, int size, float * out) {
    const floats scale = splat(1.0f / std::sqrt(static_cast<float>(size)));
    for (int i = 0; i < size; i += LANES) {
        const floats v = butterfly<4>(butterfly<2>(butterfly<1>(mul(load(values + i), scale))));
        store(out + i, LANES == 16 ? butterfly<8>(v) : v);
    }
    for (int distance = LANES; distance < size; distance *= 2) {
        for (int first = 0; first < size; first += 2 * distance) {
            for (int i = first; i < first + distance; i += LANES) {
                const floats low = load(out + i), high = load(out + i + distance);
                store(out + i, add(low, high));
                store(out + i + distance, sub(low, high));
            }
        }
    }
}

}  // namespace dspark

#endif
