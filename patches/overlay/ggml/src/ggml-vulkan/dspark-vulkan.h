// Our kernels for Vulkan. See ../dspark-gpu.
#pragma once

#include "ggml-vulkan-common.h"

bool ggml_vk_dspark_takes(const vk_device & device, const ggml_tensor * node);

// For a node that it takes: whether the node that follows can be done with it.
bool ggml_vk_dspark_can_fuse(const vk_device & device, const ggml_tensor * node, const ggml_tensor * next);

void ggml_vk_dspark_compute(ggml_backend_vk_context * ctx, vk_context & subctx, const ggml_cgraph * graph, int index);

// In ggml-vulkan.cpp.
void ggml_vk_create_pipeline_func(vk_device &             device,
                                  vk_pipeline &           pipeline,
                                  size_t                  spv_size,
                                  const void *            spv_data,
                                  const std::string       entrypoint,
                                  uint32_t                parameter_count,
                                  std::array<uint32_t, 3> wg_denoms,
                                  std::vector<uint32_t>   specialization_constants,
                                  bool                    disable_robustness,
                                  bool                    require_full_subgroups,
                                  uint32_t                required_subgroup_size);
