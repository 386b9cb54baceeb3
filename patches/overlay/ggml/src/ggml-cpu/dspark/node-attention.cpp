// Maps ggml's attention onto the kernel, and shares the work among the threads.
#include "nodes.h"

#if DSPARK_SIMD

#    include <algorithm>
#    include <numeric>

namespace dspark {

namespace {

constexpr int64_t TILE_QUERIES = 384;

bool is_cache(const ggml_tensor * t) {
    return t->type == GGML_TYPE_F16 || t->type == GGML_TYPE_Q8_0;
}

cache_type type_of(const ggml_tensor * t) {
    return t->type == GGML_TYPE_F16 ? cache_type::f16 : cache_type::q8_0;
}

// A job is one KV head with a tile of the tokens of one slice. With too few jobs for the threads, each is cut in parts.
struct attention_plan {
    const ggml_tensor *op, *q, *k, *v, *mask, *cells;

    int64_t n_heads;  // per KV head
    int64_t n_columns;
    int64_t tile_tokens;
    int64_t n_tiles;
    int64_t n_jobs;
    int64_t n_parts = 1;
    size_t  scratch_bytes;
    size_t  partial_bytes = 0;

    attention_plan(const ggml_tensor * op, int n_threads) :
        op(op),
        q(op->src[0]),
        k(op->src[1]),
        v(op->src[2]),
        mask(op->src[3]),
        cells(op->src[5]) {
        n_heads                  = q->ne[2] / k->ne[2];
        n_columns                = cells ? cells->ne[0] : k->ne[1];
        // a larger tile rounds each key and value for more queries, but every thread should get a few jobs
        const int64_t fair_share = q->ne[1] * k->ne[2] * q->ne[3] / (2 * n_threads);
        tile_tokens = std::min(q->ne[1], std::max<int64_t>(TILE_TOKENS, std::min(fair_share, TILE_QUERIES / n_heads)));
        n_tiles     = ceil_div(q->ne[1], tile_tokens);
        n_jobs      = n_tiles * k->ne[2] * q->ne[3];

        attention largest = {};
        largest.n_columns = n_columns;
        largest.n_tokens  = tile_tokens;
        largest.n_heads   = n_heads;
        largest.head_size = k->ne[0];
        scratch_bytes     = attention_scratch_bytes(largest);
        if (q->ne[1] <= TILE_TOKENS && n_jobs < 2 * n_threads && n_jobs % n_threads != 0) {
            n_parts       = n_threads / std::gcd<int64_t>(n_jobs, n_threads);
            partial_bytes = attention_partial_bytes(largest);
        }
    }

    attention job(int64_t index) const {
        const int64_t kv_head = index % k->ne[2];
        const int64_t token   = (n_tiles - 1 - index / k->ne[2] % n_tiles) * tile_tokens;  // the longest first
        const int64_t slice   = index / k->ne[2] / n_tiles;
        const auto    at      = [](const ggml_tensor * t, int64_t i1, int64_t i2, int64_t i3) {
            return static_cast<char *>(t->data) + i1 * t->nb[1] + i2 * t->nb[2] + i3 * t->nb[3];
        };
        return {
            at(q, token, kv_head * n_heads, slice),
            q->nb[1],
            q->nb[2],
            at(k, 0, kv_head, slice / (q->ne[3] / k->ne[3])),
            k->nb[1],
            at(v, 0, kv_head, slice / (q->ne[3] / v->ne[3])),
            v->nb[1],
            at(mask, token, 0, slice % mask->ne[3]),
            mask->nb[1],
            cells ? reinterpret_cast<const int32_t *>(at(cells, slice, 0, 0)) : nullptr,
            static_cast<int>(n_columns),
            static_cast<int>(std::min(tile_tokens, q->ne[1] - token)),
            static_cast<int>(n_heads),
            static_cast<int>(k->ne[0]),
            ggml_get_op_params_f32(op, 0),
            at(op, kv_head * n_heads, token, slice),
            op->nb[2],
            type_of(k),
            type_of(v),
        };
    }
};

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
           !has_softcap;
}

// The graph may get fewer threads than planned, which can change how the jobs are cut.
size_t attention_work_bytes(const ggml_tensor * op, int n_threads) {
    size_t most = 0;
    for (int n = 1; n <= n_threads; ++n) {
        const attention_plan plan(op, n);
        most = std::max(most, n * plan.scratch_bytes + plan.n_jobs * plan.partial_bytes);
    }
    return ALIGNMENT + most;
}

void compute_attention(const ggml_compute_params * params, const ggml_tensor * op) {
    const attention_plan plan(op, params->nth);

    char * scratch = aligned_work(params) + params->ith * plan.scratch_bytes;
    if (plan.n_parts == 1 && plan.n_jobs <= params->nth) {
        if (params->ith < plan.n_jobs) {
            attend(plan.job(params->ith), scratch);
        }
        return;
    }
    if (plan.n_parts == 1) {
        share(params, plan.n_jobs, [&](int64_t job) { attend(plan.job(job), scratch); });
        return;
    }

    const auto partials = [&](int64_t job) {
        return reinterpret_cast<float *>(aligned_work(params) + params->nth * plan.scratch_bytes +
                                         job * plan.partial_bytes);
    };
    for (int64_t task = params->ith; task < plan.n_jobs * plan.n_parts; task += params->nth) {
        const int64_t job = task % plan.n_jobs;
        attend_part(plan.job(job), scratch, partials(job), task / plan.n_jobs, plan.n_parts);
    }
    ggml_barrier(params->threadpool);
    for (int64_t job = 0; job < plan.n_jobs; ++job) {
        attend_merge(plan.job(job), partials(job), params->ith, params->nth);
    }
}

}  // namespace dspark

#endif
