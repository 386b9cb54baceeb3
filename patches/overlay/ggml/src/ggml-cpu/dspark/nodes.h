// What computes the nodes of a ggml graph with our kernels.
#pragma once

#include "ggml-cpu-impl.h"
#include "ggml-impl.h"
#include "kernels.h"
#include "threads/worker.h"

#include <algorithm>
#include <optional>

namespace dspark {

constexpr size_t ALIGNMENT = 64;

// A batch of up to this many tokens is a step, and a longer one is part of a prompt.
constexpr int64_t STEP_TOKENS = 32;

// What a node needs of ggml's work buffer: bytes that all threads share, and bytes for each one alone.
struct work_bytes {
    size_t shared, scratch;

    size_t buffer_for(int n_threads) const {
        return 2 * std::max(shared, n_threads * GGML_PAD(scratch, ALIGNMENT)) + 4 * ALIGNMENT;
    }
};

// A worker with its parts of the work buffer. Its scratch lies in the same place for all nodes, in the upper half,
// because a thread whose task was taken over goes on writing there while the others compute later nodes.
class node_worker : public worker {
  public:
    char * shared;
    char * scratch;

    explicit node_worker(const ggml_compute_params * params);

    // Makes ggml's own code compute one part of a node.
    ggml_compute_params params_for(int part, int n_parts) const;

  private:
    const ggml_compute_params * params;
};

inline int64_t ceil_div(int64_t a, int64_t b) {
    return (a + b - 1) / b;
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

// Whether the node is a product, attention or a small node that we compute.
bool is_ours(const ggml_tensor * op);

std::optional<weight_type> product_type(const ggml_tensor * op);
work_bytes                 product_work_bytes(const ggml_tensor * op, weight_type type);
void                       compute_product(node_worker & w, ggml_tensor * op, weight_type type);

// Takes and computes the products that come next, with the nodes around them. False unless that is several nodes.
bool compute_fusion(node_worker & w, node_cursor & nodes);
bool starts_fusion(node_cursor nodes);

// SIMD only.
bool       has_attention(const ggml_tensor * op);
work_bytes attention_work_bytes(const ggml_tensor * op);
void       compute_attention(node_worker & w, const ggml_tensor * op);

bool       is_small_node(const ggml_tensor * op);
work_bytes small_node_work_bytes(const ggml_tensor * op, int n_threads);
void       compute_small_node(node_worker & w, ggml_tensor * op);

// Takes and computes the next node, which is a small one. Tiny ones after it join it in one task.
void compute_small_nodes(node_worker & w, node_cursor & nodes);

}  // namespace dspark
