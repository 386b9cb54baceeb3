// Attention, free of ggml's tensors and threads. It exists only where DSPARK_SIMD is set.
//
// A query's result is the same bits whatever the batch around it, wherever its cells lie, and however it is shared out.
#pragma once

#include <cstddef>
#include <cstdint>

namespace dspark {

constexpr int SPAN_KEYS    = 128;            // keys that are weighed together
constexpr int SEGMENT_KEYS = 4 * SPAN_KEYS;  // keys that one thread sums; segments are merged in order

enum class cache_type { f16, q8_0 };

// The keys or the values of one KV head.
struct cache_view {
    const char * rows;
    size_t       stride;
    cache_type   type;
};

// The query heads that share one KV head, for a run of tokens. Strides are in bytes.
struct attention {
    const char *    queries;
    size_t          query_token_stride;
    size_t          query_head_stride;
    cache_view      keys;
    cache_view      values;
    int             n_cells;
    const char *    mask;   // F16 [n_tokens][n_columns]
    size_t          mask_stride;
    const int32_t * cells;  // the cache cell of each column; null if they are the same
    int             n_columns;
    int             n_tokens;
    int             n_heads;
    int             head_size;  // a multiple of 32
    float           scale;      // above 0
    char *          outputs;    // [n_tokens][n_heads][head_size]
    size_t          output_token_stride;

    int n_segments() const { return (n_columns + SEGMENT_KEYS - 1) / SEGMENT_KEYS; }

    // A partial result is a query's weighted sums, then its peak and its total weight, on whole cache lines.
    int partial_floats() const { return head_size + 16; }

    size_t segment_floats() const { return static_cast<size_t>(n_tokens) * n_heads * partial_floats(); }
};

size_t attention_scratch_bytes(const attention & a);

// `scratch` is aligned to 64.
void attend(const attention & a, char * scratch);

// The same bits as attend(), in pieces. The first writes segment_floats() for each segment from `begin` to `end`, and
// nothing else; whatever its inputs hold, it stays within them. The second takes all segments, and overwrites them.
void attend_segments(const attention & a, char * scratch, int begin, int end, float * partials);
void merge_segments(const attention & a, float * partials, int first_query, int end_query);

// Writes one head as Q8_0 blocks that share their scale, which is the form that attention reads fastest.
void write_q8_0_head(const float * values, int head_size, char * row);

// The orthonormal Walsh-Hadamard transform, which spreads a head's outliers before it is rounded. `size` is a power of
// 2, and at least 16.
void hadamard(const float * values, int size, float * out);

}  // namespace dspark
