// What computes the nodes of a ggml graph with our kernels.
#pragma once

#include "ggml-cpu-impl.h"
#include "ggml-impl.h"
#include "kernels.h"

#include <optional>

namespace dspark {

constexpr size_t ALIGNMENT = 64;

inline char * aligned_work(const ggml_compute_params * params) {
    return reinterpret_cast<char *>(GGML_PAD(reinterpret_cast<uintptr_t>(params->wdata), ALIGNMENT));
}

inline int64_t ceil_div(int64_t a, int64_t b) {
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

// Steps through the nodes that compute something.
struct node_cursor {
    const ggml_cgraph * graph;
    int                 last;  // the index of the last node taken

    int next_index() const {
        int index = last + 1;
        while (index < graph->n_nodes && ggml_op_is_empty(graph->nodes[index]->op)) {
            ++index;
        }
        return index;
    }

    // Null at the end, and for a node that ggml would skip.
    ggml_tensor * peek() const {
        const int     index = next_index();
        ggml_tensor * node  = index < graph->n_nodes ? graph->nodes[index] : nullptr;
        return node && node->flags & GGML_TENSOR_FLAG_COMPUTE && !ggml_is_empty(node) ? node : nullptr;
    }

    ggml_tensor * take() { return graph->nodes[last = next_index()]; }
};

std::optional<weight_type> product_type(const ggml_tensor * op);
size_t                     product_work_bytes(const ggml_tensor * op, weight_type type);
void                       compute_product(const ggml_compute_params * params, ggml_tensor * op, weight_type type);

// Takes and computes the products that come next, with the nodes around them. False unless that is several nodes.
bool compute_product_chain(const ggml_compute_params * params, node_cursor & nodes);

// SIMD only.
bool   has_attention(const ggml_tensor * op);
size_t attention_work_bytes(const ggml_tensor * op, int n_threads);
void   compute_attention(const ggml_compute_params * params, const ggml_tensor * op);

}  // namespace dspark
