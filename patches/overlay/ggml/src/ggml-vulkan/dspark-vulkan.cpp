#include "dspark-vulkan.h"

#include "dspark-gpu/launch.h"

using dspark_gpu::launch;

namespace {

struct shader {
    const char *          name;
    std::vector<uint32_t> code;
};

// Written by cmake/dspark-vulkan.cmake, in the order of the enumeration.
#include "dspark-shaders.inc"

dspark_gpu::limits limits_of(const vk_device & device) {
    const vk::PhysicalDeviceLimits & own  = device->properties.limits;
    const ggml_type                  copy = GGML_TYPE_Q8_0;

    dspark_gpu::limits result;
    result.range     = std::min<size_t>(own.maxStorageBufferRange, result.range);
    result.alignment = std::max<size_t>(own.minStorageBufferOffsetAlignment, result.alignment);
    result.shared    = own.maxComputeSharedMemorySize;
    result.copy      = device->mul_mat_s[copy] || device->mul_mat_m[copy] || device->mul_mat_l[copy] ? result.copy : 0;
    return result;
}

// Compiled on first use.
vk_pipeline pipeline_of(vk_device & device, const launch & job) {
    static std::mutex           mutex;
    std::lock_guard<std::mutex> guard(mutex);

    const uint32_t index    = static_cast<uint32_t>(job.name);
    vk_pipeline &  pipeline = device->dspark_pipelines[{ index, job.format, job.count }];
    if (!pipeline) {
        const shader & source = SHADERS[index][device->integer_dot_product && device->integer_dot_signed];

        vk_pipeline made         = std::make_shared<vk_pipeline_struct>();
        made->name               = source.name;
        made->parameter_count    = job.buffers.size();
        made->push_constant_size = sizeof(job.arguments);
        made->wg_denoms          = { 1, 1, 1 };
        made->align              = 1;
        made->initialized        = true;
        GGML_LOG_DEBUG("ggml_vulkan: compiling %s for format %u and count %u\n", source.name, job.format, job.count);
        ggml_vk_create_pipeline_func(device, made, source.code.size() * sizeof(uint32_t), source.code.data(), "main",
                                     made->parameter_count, made->wg_denoms, { job.format, job.count },
                                     /*disable_robustness =*/true, false, 0);
        pipeline = made;
    }
    return pipeline;
}

template <size_t... I>
void dispatch(ggml_backend_vk_context * ctx,
              vk_context &              subctx,
              vk_pipeline &             pipeline,
              const launch &            job,
              const vk_subbuffer *      buffers,
              std::index_sequence<I...>) {
    if constexpr (sizeof...(I) < dspark_gpu::MAX_BUFFERS) {  // ggml takes the buffers as a braced list
        if (sizeof...(I) < job.buffers.size()) {
            return dispatch(ctx, subctx, pipeline, job, buffers, std::make_index_sequence<sizeof...(I) + 1>());
        }
    }
    ggml_vk_dispatch_pipeline(ctx, subctx, pipeline, { buffers[I]... }, job.arguments, job.grid);
}

void run(ggml_backend_vk_context * ctx, vk_context & subctx, const launch & job, const vk_buffer & scratch) {
    vk_subbuffer buffers[dspark_gpu::MAX_BUFFERS];
    for (size_t i = 0; i < job.buffers.size(); ++i) {
        const dspark_gpu::region & part = job.buffers[i];
        if (part.tensor) {
            const vk_subbuffer whole = ggml_vk_tensor_subbuffer(ctx, part.tensor);
            buffers[i]               = { whole.buffer, whole.offset + part.offset, part.size };
        } else {
            buffers[i] = ggml_vk_subbuffer(ctx, scratch, part.offset);
        }
    }
    vk_pipeline pipeline = pipeline_of(ctx->device, job);
    ggml_pipeline_request_descriptor_sets(ctx, pipeline, 1);
    dispatch(ctx, subctx, pipeline, job, buffers, std::make_index_sequence<1>());
}

// The scratch memory is ggml's prealloc_y, which remembers what it holds. No pipeline beside the tensor marks it as ours.
void fill_scratch(ggml_backend_vk_context * ctx, vk_context & subctx, const dspark_gpu::plan & plan) {
    if (plan.needs_first(ctx->prealloc_y_last_pipeline_used ? nullptr : ctx->prealloc_y_last_tensor_used)) {
        if (ctx->prealloc_size_y < plan.scratch_bytes) {
            ctx->prealloc_size_y = plan.scratch_bytes * 3 / 2;  // growing waits for the device
            ggml_vk_preallocate_buffers(ctx, subctx);
        }
        if (ctx->prealloc_y_need_sync) {
            ggml_vk_sync_buffers(ctx, subctx);
        }
        run(ctx, subctx, plan.first, ctx->prealloc_y);
        if (!plan.rest.empty()) {  // a later product waits for the node itself
            ggml_vk_sync_buffers(ctx, subctx);
        }
        ctx->prealloc_y_last_pipeline_used = nullptr;
        ctx->prealloc_y_last_tensor_used   = plan.rounded;
    }
    ctx->prealloc_y_need_sync = true;
}

// Copies the weights of this product, and of as many later ones as fit. Stock's products then run side by side as usual,
// with no barrier of ours between them.
void copy_ahead(ggml_backend_vk_context * ctx, vk_context & subctx, const ggml_cgraph * graph, int first) {
    const dspark_gpu::limits device = limits_of(ctx->device);
    if (!ctx->dspark_copies) {
        ctx->dspark_copies = ggml_vk_create_buffer_device(ctx->device, device.copy);
    }
    ctx->dspark_copied.clear();
    ggml_vk_sync_buffers(ctx, subctx);

    size_t offset = 0;
    for (int index = first; index < graph->n_nodes; ++index) {
        const ggml_tensor * node = graph->nodes[index];
        // Weights that are not the device's own arrive only in time for their product.
        const bool is_ready = index == first || (node->op == GGML_OP_MUL_MAT && (node->flags & GGML_TENSOR_FLAG_COMPUTE) &&
                                                 node->src[0]->buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        if (!is_ready || !ggml_vk_dspark_takes(ctx->device, node) || !dspark_gpu::is_for_stock(node, device)) {
            continue;
        }
        dspark_gpu::plan plan = dspark_gpu::plan_for(node, nullptr, device);
        if (offset + plan.scratch_bytes > device.copy) {
            break;
        }
        plan.first.buffers.back().offset = ctx->dspark_copied[node->src[0]] = offset;
        run(ctx, subctx, plan.first, ctx->dspark_copies);
        offset += GGML_PAD(plan.scratch_bytes, std::max<size_t>(device.alignment, 256));
    }
    ggml_vk_sync_buffers(ctx, subctx);
}

void multiply_by_stock(ggml_backend_vk_context * ctx, vk_context & subctx, const ggml_cgraph * whole, int index) {
    const ggml_tensor * node = whole->nodes[index];
    if (!ctx->dspark_copied.count(node->src[0])) {
        copy_ahead(ctx, subctx, whole, index);
    }
    const size_t offset = ctx->dspark_copied.extract(node->src[0]).mapped();

    std::string                    name;
    ggml_backend_vk_buffer_context memory(ctx->device, vk_buffer(ctx->dspark_copies), name);
    ggml_backend_buffer            buffer = *node->buffer;
    buffer.context                        = &memory;

    dspark_gpu::stock_product product(node, static_cast<char *>(vk_ptr_base) + offset);
    product.weights.buffer = &buffer;

    ggml_tensor * nodes[] = { &product.node };
    ggml_cgraph   graph   = {};
    graph.n_nodes         = 1;
    graph.nodes           = nodes;
    ggml_vk_mul_mat(ctx, subctx, &graph, 0);

    memory.dev_buffer.reset();  // it was only lent
}

}  // namespace

bool ggml_vk_dspark_takes(const vk_device & device, const ggml_tensor * node) {
    return dspark_gpu::takes(node, limits_of(device)) && ggml_nbytes(node->src[0]) <= device->max_buffer_size;
}

bool ggml_vk_dspark_can_fuse(const vk_device & device, const ggml_tensor * node, const ggml_tensor * next) {
    return dspark_gpu::can_fuse(node, next, limits_of(device));
}

void ggml_vk_dspark_compute(ggml_backend_vk_context * ctx, vk_context & subctx, const ggml_cgraph * graph, int index) {
    const ggml_tensor *    next = ctx->num_additional_fused_ops > 0 ? graph->nodes[index + 1] : nullptr;
    const dspark_gpu::plan plan = dspark_gpu::plan_for(graph->nodes[index], next, limits_of(ctx->device));
    if (plan.is_for_stock) {
        multiply_by_stock(ctx, subctx, graph, index);
    } else if (plan.scratch_bytes > 0) {
        fill_scratch(ctx, subctx, plan);
    }
    for (const launch & job : plan.rest) {
        run(ctx, subctx, job, ctx->prealloc_y);
    }
}
