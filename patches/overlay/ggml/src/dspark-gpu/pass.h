// One pass over a graph, for backends whose tensors have addresses. Vulkan's own loop does as much there.
#pragma once

#include "ggml-impl.h"
#include "launch.h"

namespace dspark_gpu {

class pass {
  public:
    pass(const limits & device, bool may_fuse) : device(device), may_fuse(may_fuse) {}

    virtual ~pass() = default;

    // Returns how many nodes it has computed from `index` on, which is 0 if our kernels do not take that one.
    int compute(const ggml_cgraph * graph, int index, int stream) {
        const ggml_tensor * node = graph->nodes[index];
        if (!takes(node, device)) {
            return 0;
        }
        const ggml_tensor * next = fused_with(graph, index);
        const plan          jobs = plan_for(node, next, device);

        // Products with one input round it once, unless they run side by side.
        if (jobs.needs_first(stream == rounded_on ? rounded : nullptr)) {
            scratch = replace_scratch(jobs.scratch_bytes);
            run(jobs.first, scratch);
            rounded    = jobs.rounded;
            rounded_on = stream;
        }
        for (const launch & job : jobs.rest) {
            run(job, scratch);
        }
        if (jobs.is_for_stock) {
            stock_product product(node, scratch);
            multiply(&product.node);
        }
        return next ? 2 : 1;
    }

  private:
    // The earlier memory is needed only by what has been launched already.
    virtual void * replace_scratch(size_t bytes) = 0;

    virtual void run(const launch & job, void * memory) = 0;

    // With stock's kernels.
    virtual void multiply(ggml_tensor * product) = 0;

    const ggml_tensor * fused_with(const ggml_cgraph * graph, int index) const {
        if (!may_fuse || index + 1 == graph->n_nodes) {
            return nullptr;
        }
        const ggml_tensor *node = graph->nodes[index], *next = graph->nodes[index + 1];
        if (!can_fuse(node, next, device) || !ggml_can_fuse(graph, index, { node->op, next->op })) {
            return nullptr;
        }
        // A norm's values, or weights that were copied for this product alone, may have given their place to the next node.
        const char *source = static_cast<char *>(node->src[0]->data), *outputs = static_cast<char *>(next->data);
        const bool  is_apart = source >= outputs + ggml_nbytes(next) || outputs >= source + ggml_nbytes(node->src[0]);
        return is_apart || (node->op == GGML_OP_RMS_NORM && source == outputs) ? next : nullptr;
    }

    const limits        device;
    const bool          may_fuse;
    void *              scratch    = nullptr;
    const ggml_tensor * rounded    = nullptr;  // what the scratch memory holds
    int                 rounded_on = 0;
};

}  // namespace dspark_gpu
