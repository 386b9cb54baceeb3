// The CPU backend's hooks.
#include "dspark-cpu.h"

#include "nodes.h"
#include "ops.h"

using namespace dspark;

namespace {

bool overlap(const ggml_tensor * a, const ggml_tensor * b) {
    const auto start = [](const ggml_tensor * t) {
        return reinterpret_cast<uintptr_t>(t->data);
    };
    return start(a) < start(b) + ggml_nbytes(b) && start(b) < start(a) + ggml_nbytes(a);
}

bool touches(const ggml_tensor * node, const ggml_tensor * memory) {
    for (const ggml_tensor * source : node->src) {
        if (source && overlap(source, memory)) {
            return true;
        }
    }
    return overlap(node, memory);
}

// The RoPE of queries and of keys needs no barrier between them, nor do the writes of keys and of values to the cache.
// With rows of one length, each thread uses the same part of the work buffer for both.
bool compute_independent_pair(const ggml_compute_params * params, node_cursor & nodes) {
    node_cursor  ahead = nodes;
    ggml_tensor *first = ahead.take(), *second = ahead.peek();
    if ((first->op != GGML_OP_ROPE && first->op != GGML_OP_SET_ROWS) || !second || second->op != first->op ||
        second->ne[0] != first->ne[0] || touches(second, first) || touches(first, second)) {
        return false;
    }
    const auto compute = first->op == GGML_OP_ROPE ? ggml_compute_forward_rope : ggml_compute_forward_set_rows;
    compute(params, first);
    compute(params, ahead.take());
    nodes = ahead;
    return true;
}

}  // namespace

// Q4_0 is left to be repacked: no target that promises the same answer has it.
bool ggml_cpu_dspark_forbids_repacking(const ggml_tensor * op) {
    return product_type(op) == weight_type::q8_0;
}

bool ggml_cpu_dspark_work_size([[maybe_unused]] int n_threads, const ggml_tensor * op, size_t * size) {
    if (const auto type = product_type(op)) {
        *size = product_work_bytes(op, *type);
        return true;
    }
#if DSPARK_SIMD
    if (has_attention(op)) {
        *size = attention_work_bytes(op, n_threads);
        return true;
    }
#endif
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

int ggml_cpu_dspark_compute_fused(const ggml_compute_params * params, const ggml_cgraph * graph, int index) {
    node_cursor nodes = { graph, index - 1 };
    const bool  fused =
        nodes.peek() && (compute_product_chain(params, nodes) || compute_independent_pair(params, nodes));
    return fused ? nodes.last - index : 0;
}
