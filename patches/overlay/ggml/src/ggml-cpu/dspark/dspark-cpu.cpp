// Maps ggml's matrix products and attention onto the kernels, and shares the work among its threads.
#include "dspark-cpu.h"

#include "ggml-backend.h"
#include "ggml-cpu-impl.h"
#include "kernels.h"

#include <algorithm>
#include <numeric>
#include <optional>

namespace {

constexpr size_t ALIGNMENT = 64;

char * aligned_work(const ggml_compute_params * params) {
    return reinterpret_cast<char *>(GGML_PAD(reinterpret_cast<uintptr_t>(params->wdata), ALIGNMENT));
}

int64_t ceil_div(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}

// Calls work(0) to work(n_tasks - 1), each on the first thread that is free. Starts with a barrier.
template <typename Work> void share(const ggml_compute_params * params, int64_t n_tasks, Work work) {
    if (params->ith == 0) {
        ggml_threadpool_chunk_set(params->threadpool, params->nth);
    }
    ggml_barrier(params->threadpool);
    for (int64_t task = params->ith; task < n_tasks; task = ggml_threadpool_chunk_add(params->threadpool, 1)) {
        work(task);
    }
}

//
// Matrix products
//

std::optional<dspark::weight_type> product_type(const ggml_tensor * op) {
    if (op->op != GGML_OP_MUL_MAT) {
        return {};
    }
    const ggml_tensor * weights = op->src[0];
    const ggml_tensor * inputs  = op->src[1];

    dspark::weight_type type;
    switch (weights->type) {
            // clang-format off
        case GGML_TYPE_DSPARK_W4: type = dspark::weight_type::w4;   break;
        case GGML_TYPE_DSPARK_W6: type = dspark::weight_type::w6;   break;
        case GGML_TYPE_Q4_0:      type = dspark::weight_type::q4_0; break;
        case GGML_TYPE_Q5_0:      type = dspark::weight_type::q5_0; break;
        case GGML_TYPE_Q8_0:      type = dspark::weight_type::q8_0; break;
        default:                  return {};
            // clang-format on
    }
    const bool repacked = weights->extra != nullptr;
    const bool fits     = ggml_is_matrix(weights) && weights->nb[0] == ggml_type_size(weights->type) &&
                          inputs->type == GGML_TYPE_F32 && inputs->nb[0] == sizeof(float) && ggml_is_contiguous(op);
    return dspark::has_product(type) && fits && !repacked ? std::optional(type) : std::nullopt;
}

void compute_product(const ggml_compute_params * params, ggml_tensor * op, dspark::weight_type type) {
    const ggml_tensor * weights = op->src[0];
    const ggml_tensor * inputs  = op->src[1];

    const dspark::product p = { type,
                                static_cast<const char *>(weights->data),
                                weights->nb[1],
                                weights->ne[1],
                                weights->ne[0],
                                ggml_nrows(inputs),
                                aligned_work(params),
                                static_cast<float *>(op->data) };

    const int64_t per_token = ceil_div(p.width, 256);
    const int64_t n_pieces  = per_token * p.n_tokens;
    for (int64_t piece = n_pieces * params->ith / params->nth, end = n_pieces * (params->ith + 1) / params->nth;
         piece < end;) {
        const int64_t token = piece / per_token;
        const int64_t first = piece % per_token;
        const int64_t count = std::min(per_token - first, end - piece);
        const int64_t plane = token / inputs->ne[1];
        const char *  row   = static_cast<const char *>(inputs->data) + token % inputs->ne[1] * inputs->nb[1] +
                              plane % inputs->ne[2] * inputs->nb[2] + plane / inputs->ne[2] * inputs->nb[3];
        dspark::quantize_inputs(p, token, reinterpret_cast<const float *>(row), first * 256,
                                std::min(p.width, (first + count) * 256));
        piece += count;
    }

    // Every task starts with cold memory, so few are better; but cores differ, and all should end together.
    // Each thread's first task is most of its share, and small ones even out the rest.
    const int64_t n_panels = ceil_div(p.n_rows, dspark::PANEL_ROWS);
    const int64_t large    = std::max<int64_t>(1, n_panels * 3 / 4 / params->nth);
    const int64_t small    = std::max<int64_t>(1, large / 12);
    const int64_t n_small  = ceil_div(std::max<int64_t>(0, n_panels - large * params->nth), small);
    const auto    row_of   = [&](int64_t task) {
        const int64_t n_large = std::min<int64_t>(task, params->nth);
        return std::min(p.n_rows, (n_large * large + (task - n_large) * small) * dspark::PANEL_ROWS);
    };
    share(params, params->nth + n_small,
          [&](int64_t task) { dspark::multiply_rows(p, row_of(task), row_of(task + 1)); });
}

//
// Attention
//

#if DSPARK_SIMD

bool has_attention(const ggml_tensor * op) {
    if (op->op != GGML_OP_FLASH_ATTN_EXT) {
        return false;
    }
    const ggml_tensor *q = op->src[0], *k = op->src[1], *v = op->src[2], *mask = op->src[3], *sinks = op->src[4];

    const bool has_alibi   = ggml_get_op_params_f32(op, 1) != 0.0f;
    const bool has_softcap = ggml_get_op_params_f32(op, 2) != 0.0f;
    return q->type == GGML_TYPE_F32 && k->type == GGML_TYPE_F16 && v->type == GGML_TYPE_F16 && k->ne[0] == v->ne[0] &&
           k->ne[0] % 32 == 0 && k->ne[2] == v->ne[2] && mask && mask->type == GGML_TYPE_F16 && mask->ne[2] == 1 &&
           !sinks && !has_alibi && !has_softcap;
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
        n_heads     = q->ne[2] / k->ne[2];
        n_columns   = cells ? cells->ne[0] : k->ne[1];
        tile_tokens = std::min(q->ne[1], std::max<int64_t>(dspark::TILE_TOKENS, 96 / n_heads));
        n_tiles     = ceil_div(q->ne[1], tile_tokens);
        n_jobs      = n_tiles * k->ne[2] * q->ne[3];

        dspark::attention largest = {};
        largest.n_columns         = n_columns;
        largest.n_tokens          = tile_tokens;
        largest.n_heads           = n_heads;
        largest.head_size         = k->ne[0];
        scratch_bytes             = dspark::attention_scratch_bytes(largest);
        if (tile_tokens <= dspark::TILE_TOKENS && n_jobs < 2 * n_threads && n_jobs % n_threads != 0) {
            n_parts       = n_threads / std::gcd<int64_t>(n_jobs, n_threads);
            partial_bytes = dspark::attention_partial_bytes(largest);
        }
    }

    dspark::attention job(int64_t index) const {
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
        };
    }
};

void compute_attention(const ggml_compute_params * params, const ggml_tensor * op) {
    const attention_plan plan(op, params->nth);

    char * scratch = aligned_work(params) + params->ith * plan.scratch_bytes;
    if (plan.n_parts == 1) {
        share(params, plan.n_jobs, [&](int64_t job) { dspark::attend(plan.job(job), scratch); });
        return;
    }

    const auto partials = [&](int64_t job) {
        return reinterpret_cast<float *>(aligned_work(params) + params->nth * plan.scratch_bytes +
                                         job * plan.partial_bytes);
    };
    for (int64_t task = params->ith; task < plan.n_jobs * plan.n_parts; task += params->nth) {
        const int64_t job = task % plan.n_jobs;
        dspark::attend_part(plan.job(job), scratch, partials(job), task / plan.n_jobs, plan.n_parts);
    }
    ggml_barrier(params->threadpool);
    for (int64_t job = 0; job < plan.n_jobs; ++job) {
        dspark::attend_merge(plan.job(job), partials(job), params->ith, params->nth);
    }
}

#endif

}  // namespace

// Q4_0 is left to be repacked: no target that promises the same answer has it.
bool ggml_cpu_dspark_forbids_repacking(const ggml_tensor * op) {
    return product_type(op) == dspark::weight_type::q8_0;
}

bool ggml_cpu_dspark_work_size(int n_threads, const ggml_tensor * op, size_t * size) {
    if (const auto type = product_type(op)) {
        *size = ALIGNMENT + dspark::product_input_bytes(*type, op->src[1]->ne[0], ggml_nrows(op->src[1]));
        return true;
    }
#if DSPARK_SIMD
    if (has_attention(op)) {
        // the graph may get fewer threads than planned, which can change how the jobs are cut
        *size = 0;
        for (int n = 1; n <= n_threads; ++n) {
            const attention_plan plan(op, n);
            *size = std::max(*size, ALIGNMENT + n * plan.scratch_bytes + plan.n_jobs * plan.partial_bytes);
        }
        return true;
    }
#endif
    GGML_UNUSED(n_threads);
    return false;
}

bool ggml_cpu_dspark_compute_forward(const ggml_compute_params * params, ggml_tensor * op) {
    if (const auto type = product_type(op)) {
        compute_product(params, op, *type);
        return true;
    }
#if DSPARK_SIMD
    if (has_attention(op)) {
        compute_attention(params, op);
        return true;
    }
#endif
    return false;
}
