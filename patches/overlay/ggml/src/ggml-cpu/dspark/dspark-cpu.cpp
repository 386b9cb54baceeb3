// The CPU backend's hooks for single nodes and for series of them.
#include "dspark-cpu.h"

#include "nodes.h"

namespace dspark {

bool is_ours(const ggml_tensor * op) {
#if DSPARK_SIMD
    if (has_attention(op)) {
        return true;
    }
#endif
    return is_small_node(op) || product_type(op);
}

namespace {

void compute_node(node_worker & w, ggml_tensor * op) {
    if (is_small_node(op)) {
        compute_small_node(w, op);
    } else if (const auto type = product_type(op)) {
        compute_product(w, op, *type);
    } else {
#if DSPARK_SIMD
        compute_attention(w, op);
#endif
    }
}

work_bytes work_bytes_of(const ggml_tensor * op, int n_threads) {
#if DSPARK_SIMD
    if (has_attention(op)) {
        return attention_work_bytes(op);
    }
#endif
    return is_small_node(op) ? small_node_work_bytes(op, n_threads) : product_work_bytes(op, *product_type(op));
}

bool has_our_node(const node_cursor & nodes) {
    return nodes.peek() && is_ours(nodes.peek());
}

}  // namespace

}  // namespace dspark

using namespace dspark;

bool ggml_cpu_dspark_forbids_repacking(const ggml_tensor * op) {
    return product_type(op).has_value();
}

bool ggml_cpu_dspark_work_size(int n_threads, const ggml_tensor * op, size_t * size) {
    if (!is_ours(op)) {
        return false;
    }
    *size = work_bytes_of(op, n_threads).buffer_for(n_threads);
    return true;
}

bool ggml_cpu_dspark_compute_forward(const ggml_compute_params * params, ggml_tensor * op) {
    if (!is_ours(op)) {
        return false;
    }
    node_worker w(params);
    compute_node(w, op);
    return true;
}

// Usually this takes the whole graph, so that ggml's barrier, which waits for every thread, comes only at its end.
int ggml_cpu_dspark_compute_fused(const ggml_compute_params * params, const ggml_cgraph * graph, int index) {
    node_cursor nodes = { graph, index - 1 };
    if (!has_our_node(nodes) || !has_our_node({ graph, index })) {
        return 0;
    }
    node_worker w(params);
    while (has_our_node(nodes)) {
        if (compute_fusion(w, nodes)) {
            continue;
        }
        if (is_small_node(nodes.peek())) {
            compute_small_nodes(w, nodes);
        } else {
            compute_node(w, nodes.take());
        }
    }
    return nodes.last - index;
}
