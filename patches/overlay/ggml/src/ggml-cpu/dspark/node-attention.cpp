// Maps ggml's attention onto the kernel, and shares the work among the threads.
#include "attention/attention.h"
#include "nodes.h"

#if DSPARK_SIMD

#    include <algorithm>
#    include <cstring>

namespace dspark {

namespace {

// A task lays out each key and value once for its queries, which is worth less to fewer of them.
constexpr int64_t MOST_QUERIES = 384, LEAST_QUERIES = 32;

// In a step, a task takes at most this many segments, and this many partial results.
constexpr int64_t MOST_SEGMENTS = 8, MOST_PARTIALS = 256;

bool is_cache(const ggml_tensor * t) {
    return t->type == GGML_TYPE_F16 || t->type == GGML_TYPE_Q8_0;
}

char * at(const ggml_tensor * t, int64_t i1, int64_t i2, int64_t i3) {
    return static_cast<char *>(t->data) + i1 * t->nb[1] + i2 * t->nb[2] + i3 * t->nb[3];
}

// A row is one token's queries for one KV head. Rows are numbered by slice, then by KV head, then by token.
struct attention_node {
    const ggml_tensor *op, *q, *k, *v, *mask, *cells;

    const int64_t n_tokens = q->ne[1];             // per slice
    const int64_t n_heads  = q->ne[2] / k->ne[2];  // per KV head
    const int64_t n_rows   = n_tokens * k->ne[2] * q->ne[3];

    explicit attention_node(const ggml_tensor * op) :
        op(op),
        q(op->src[0]),
        k(op->src[1]),
        v(op->src[2]),
        mask(op->src[3]),
        cells(op->src[5]) {}

    bool is_step() const { return n_tokens * q->ne[3] <= STEP_TOKENS; }

    int64_t most_rows() const {
        return is_step() ? n_tokens : std::clamp<int64_t>(MOST_QUERIES / n_heads, 1, n_tokens);
    }

    // Enough to tell sizes by, which are needed before the tensors have addresses.
    attention shape(int64_t count) const {
        attention a = {};
        a.n_cells   = k->ne[1];
        a.n_columns = cells ? cells->ne[0] : k->ne[1];
        a.n_tokens  = count;
        a.n_heads   = n_heads;
        a.head_size = k->ne[0];
        return a;
    }

    // The rows from `first` on, up to `end` or to the last of their KV head.
    attention rows(int64_t first, int64_t end) const {
        const int64_t token = first % n_tokens, kv_head = first / n_tokens % k->ne[2];
        const int64_t slice = first / n_tokens / k->ne[2];
        const auto    view  = [&](const ggml_tensor * t) {
            return cache_view{ at(t, 0, kv_head, slice / (q->ne[3] / t->ne[3])), t->nb[1],
                               t->type == GGML_TYPE_F16 ? cache_type::f16 : cache_type::q8_0 };
        };
        attention a           = shape(std::min(end - first, n_tokens - token));
        a.queries             = at(q, token, kv_head * n_heads, slice);
        a.query_token_stride  = q->nb[1];
        a.query_head_stride   = q->nb[2];
        a.keys                = view(k);
        a.values              = view(v);
        a.mask                = at(mask, token, 0, slice % mask->ne[3]);
        a.mask_stride         = mask->nb[1];
        a.cells               = cells ? reinterpret_cast<const int32_t *>(at(cells, slice, 0, 0)) : nullptr;
        a.scale               = ggml_get_op_params_f32(op, 0);
        a.outputs             = at(op, kv_head * n_heads, token, slice);
        a.output_token_stride = op->nb[2];
        return a;
    }
};

// A prompt has rows enough for all threads.
void compute_prompt(node_worker & w, const attention_node & node) {
    const grain sizes = { std::clamp<int64_t>(LEAST_QUERIES / node.n_heads, 1, node.most_rows()), node.most_rows() };
    w.share(node.n_rows, sizes, [&](int64_t row, int64_t end) {
        while (row < end) {
            const attention a = node.rows(row, end);
            attend(a, w.scratch);
            row += a.n_tokens;
        }
    });
}

int64_t most_segments(const attention & a) {
    return std::clamp<int64_t>(MOST_PARTIALS / (a.n_tokens * a.n_heads), 1, MOST_SEGMENTS);
}

// A step has few rows, so its items are the segments of each tile of rows. A second phase merges them.
void compute_step(node_worker & w, const attention_node & node) {
    const attention whole      = node.shape(node.n_tokens);
    const int64_t   n_segments = whole.n_segments();

    // all of a KV head's rows share one reading of the cache, unless that leaves threads idle
    int64_t tile_rows = node.n_tokens;
    while (tile_rows % 2 == 0 && tile_rows * node.n_heads >= 16 && node.n_rows / tile_rows * n_segments < w.n_threads) {
        tile_rows /= 2;
    }
    const auto tile = [&](int64_t index) {
        return node.rows(index * tile_rows, (index + 1) * tile_rows);
    };
    const int64_t n_tiles = node.n_rows / tile_rows, tile_queries = tile_rows * node.n_heads;
    const size_t  item_floats = node.shape(tile_rows).segment_floats();

    float * partials = reinterpret_cast<float *>(w.shared);
    float * own      = reinterpret_cast<float *>(w.scratch + attention_scratch_bytes(whole));
    w.share_with_takeover(
        n_tiles * n_segments, { 1, most_segments(whole) },
        [&](int64_t begin, int64_t end) {
            for (int64_t item = begin; item < end;) {
                const int64_t first = item % n_segments, count = std::min(end - item, n_segments - first);
                attend_segments(tile(item / n_segments), w.scratch, first, first + count,
                                own + (item - begin) * item_floats);
                item += count;
            }
        },
        [&](int64_t begin, int64_t end) {
            memcpy(partials + begin * item_floats, own, (end - begin) * item_floats * sizeof(float));
        });

    const int64_t n_queries = n_tiles * tile_queries;
    w.share(n_queries, { ceil_div(LEAST_QUERIES, n_segments), n_queries }, [&](int64_t query, int64_t end) {
        while (query < end) {
            const int64_t index = query / tile_queries, first = query % tile_queries;
            const int64_t count = std::min(end - query, tile_queries - first);
            merge_segments(tile(index), partials + index * n_segments * item_floats, first, first + count);
            query += count;
        }
    });
}

}  // namespace

bool has_attention(const ggml_tensor * op) {
    if (op->op != GGML_OP_FLASH_ATTN_EXT) {
        return false;
    }
    const ggml_tensor *q = op->src[0], *k = op->src[1], *v = op->src[2], *mask = op->src[3], *sinks = op->src[4];

    const bool has_alibi   = ggml_get_op_params_f32(op, 1) != 0.0f;
    const bool has_softcap = ggml_get_op_params_f32(op, 2) != 0.0f;
    return q->type == GGML_TYPE_F32 && is_cache(k) && is_cache(v) && k->ne[0] == v->ne[0] && k->ne[0] % 32 == 0 &&
           k->ne[2] == v->ne[2] && mask && mask->type == GGML_TYPE_F16 && mask->ne[2] == 1 && !sinks && !has_alibi &&
           !has_softcap && ggml_get_op_params_f32(op, 0) > 0.0f && !ggml_is_empty(op);
}

work_bytes attention_work_bytes(const ggml_tensor * op) {
    const attention_node node(op);
    const attention      largest = node.shape(node.most_rows());
    if (!node.is_step()) {
        return { 0, attention_scratch_bytes(largest) };
    }
    return { sizeof(float) * largest.n_segments() * node.shape(node.n_rows).segment_floats(),
             attention_scratch_bytes(largest) + sizeof(float) * most_segments(largest) * largest.segment_floats() };
}

void compute_attention(node_worker & w, const ggml_tensor * op) {
    const attention_node node(op);
    (node.is_step() ? compute_step : compute_prompt)(w, node);
}

}  // namespace dspark

#endif
