// The small nodes between products and attention. Most are ggml's own code, called with a task's number in place of a
// thread's. That is right for those that use no barrier, and no work buffer but the one that RoPE is given.
#include "attention/attention.h"
#include "binary-ops.h"
#include "nodes.h"
#include "ops.h"

#include <algorithm>
#include <cstring>

namespace dspark {

namespace {

using forward = void (*)(const ggml_compute_params * params, ggml_tensor * op);

constexpr int64_t TASK_ELEMENTS  = 4096;  // a few microseconds, against a fraction of one to hand a task out
constexpr int     TASKS_A_THREAD = 4;

#if DSPARK_SIMD

template <typename Row> void for_own_rows(const ggml_compute_params * params, int64_t n_rows, Row row) {
    for (int64_t i = n_rows * params->ith / params->nth; i < n_rows * (params->ith + 1) / params->nth; ++i) {
        row(i);
    }
}

// llama.cpp rotates the heads of a quantized cache, by a product that it marks.
bool is_hadamard(const ggml_tensor * op) {
    const ggml_tensor * values = op->src[1];
    return ggml_get_op_params_i32(op, 1) == GGML_HINT_SRC0_IS_HADAMARD && values->type == GGML_TYPE_F32 &&
           ggml_is_contiguous(values) && ggml_is_contiguous(op) && ggml_are_same_shape(values, op) && op->ne[0] >= 16;
}

void forward_hadamard(const ggml_compute_params * params, ggml_tensor * op) {
    const int64_t size = op->ne[0];
    for_own_rows(params, ggml_nrows(op), [&](int64_t row) {
        hadamard(static_cast<const float *>(op->src[1]->data) + row * size, size,
                 static_cast<float *>(op->data) + row * size);
    });
}

// `heads` is the written values in their own shape.
bool writes_q8_0_cache(const ggml_tensor * op, const ggml_tensor * heads) {
    constexpr int64_t LARGEST_HEAD = 256;

    return op->type == GGML_TYPE_Q8_0 && op->view_src && strncmp(op->view_src->name, "cache_", 6) == 0 &&
           ggml_is_contiguous(op) && heads && heads->type == GGML_TYPE_F32 && heads->ne[0] % 32 == 0 &&
           heads->ne[0] <= LARGEST_HEAD && op->ne[0] % heads->ne[0] == 0;
}

// New tokens come as a view of their heads, with a row for each token.
bool stores_heads(const ggml_tensor * op) {
    const ggml_tensor * rows = op->src[0];
    return rows->op == GGML_OP_VIEW && ggml_is_matrix(rows) && op->src[1]->type == GGML_TYPE_I64 &&
           writes_q8_0_cache(op, rows->src[0]);
}

void forward_store_heads(const ggml_compute_params * params, ggml_tensor * op) {
    const ggml_tensor *rows = op->src[0], *cells = op->src[1];
    const int64_t      head_size = rows->src[0]->ne[0];
    for_own_rows(params, rows->ne[1], [&](int64_t row) {
        const auto * values =
            reinterpret_cast<const float *>(static_cast<const char *>(rows->data) + row * rows->nb[1]);
        const int64_t cell =
            *reinterpret_cast<const int64_t *>(static_cast<const char *>(cells->data) + row * cells->nb[0]);
        GGML_ASSERT(cell >= 0 && cell < op->ne[1]);
        for (int64_t first = 0; first < op->ne[0]; first += head_size) {
            write_q8_0_head(values + first, head_size,
                            static_cast<char *>(op->data) + cell * op->nb[1] + ggml_row_size(op->type, first));
        }
    });
}

// A context shift writes all keys again.
bool copies_heads(const ggml_tensor * op) {
    return ggml_is_contiguous(op->src[0]) && writes_q8_0_cache(op, op->src[0]);
}

void forward_copy_heads(const ggml_compute_params * params, ggml_tensor * op) {
    const int64_t head_size = op->src[0]->ne[0];
    for_own_rows(params, ggml_nrows(op->src[0]), [&](int64_t head) {
        write_q8_0_head(static_cast<const float *>(op->src[0]->data) + head * head_size, head_size,
                        static_cast<char *>(op->data) + head * ggml_row_size(op->type, head_size));
    });
}

#endif

forward forward_of(const ggml_tensor * op) {
#if DSPARK_SIMD
    if (op->op == GGML_OP_MUL_MAT && is_hadamard(op)) {
        return forward_hadamard;
    }
    if (op->op == GGML_OP_SET_ROWS && stores_heads(op)) {
        return forward_store_heads;
    }
    if (op->op == GGML_OP_CPY && copies_heads(op)) {
        return forward_copy_heads;
    }
#endif
    const ggml_tensor * source    = op->src[0];
    const auto          if_floats = [&](forward compute) {
        return source->type == GGML_TYPE_F32 && (op->type == GGML_TYPE_F32 || op->type == GGML_TYPE_F16) ? compute :
                                                                                                           nullptr;
    };
    switch (op->op) {
            // clang-format off
        case GGML_OP_ADD:      return if_floats(ggml_compute_forward_add);
        case GGML_OP_MUL:      return if_floats(ggml_compute_forward_mul);
        case GGML_OP_SCALE:    return if_floats(ggml_compute_forward_scale);
        case GGML_OP_RMS_NORM: return if_floats(ggml_compute_forward_rms_norm);
        case GGML_OP_GLU:      return if_floats(ggml_compute_forward_glu);
        case GGML_OP_ROPE:     return if_floats(ggml_compute_forward_rope);
        case GGML_OP_CPY:      return if_floats(ggml_compute_forward_cpy);
        case GGML_OP_CONT:     return if_floats(ggml_compute_forward_cont);
        case GGML_OP_SET_ROWS: return source->type == GGML_TYPE_F32 ? ggml_compute_forward_set_rows : nullptr;
        case GGML_OP_GET_ROWS: return source->extra ? nullptr : ggml_compute_forward_get_rows;
        case GGML_OP_CUSTOM:   return ggml_compute_forward_custom;
        default:               return nullptr;
            // clang-format on
    }
}

int count_tasks(const ggml_tensor * op, int n_threads) {
    if (op->op == GGML_OP_CUSTOM || n_threads == 1) {
        return n_threads;
    }
    int64_t work = ggml_nelements(op->op == GGML_OP_SET_ROWS ? op->src[0] : op);
    if (op->op == GGML_OP_ROPE) {
        work += 16 * op->ne[0] * op->ne[2];  // each token's sines and cosines
    }
    return std::clamp<int64_t>(work / TASK_ELEMENTS, 1, TASKS_A_THREAD * n_threads);
}

void compute_task(const node_worker & w, ggml_tensor * op, int task, int n_tasks) {
    const ggml_compute_params params = w.params_for(task, n_tasks);
    forward_of(op)(&params, op);
}

}  // namespace

bool is_small_node(const ggml_tensor * op) {
    return forward_of(op) != nullptr;
}

work_bytes small_node_work_bytes(const ggml_tensor * op, int n_threads) {
    const size_t task_bytes = op->op == GGML_OP_ROPE ? sizeof(float) * (op->ne[0] + CACHE_LINE_SIZE_F32) : 0;
    return { task_bytes * TASKS_A_THREAD * n_threads, 0 };
}

void compute_small_node(node_worker & w, ggml_tensor * op) {
    const int n_tasks = count_tasks(op, w.n_threads);
    w.share(n_tasks, { 1, 1 }, [&](int64_t task, int64_t) { compute_task(w, op, task, n_tasks); });
}

void compute_small_nodes(node_worker & w, node_cursor & nodes) {
    const auto is_one_task = [&](const ggml_tensor * op) {
        return op && is_small_node(op) && count_tasks(op, w.n_threads) == 1 && !starts_fusion(nodes);
    };
    if (!is_one_task(nodes.peek())) {
        compute_small_node(w, nodes.take());
        return;
    }
    node_cursor series = nodes;
    while (is_one_task(nodes.peek())) {
        nodes.take();
    }
    w.share(1, { 1, 1 }, [&](int64_t, int64_t) {
        while (series.last < nodes.last) {
            compute_task(w, series.take(), 0, 1);
        }
    });
}

}  // namespace dspark
