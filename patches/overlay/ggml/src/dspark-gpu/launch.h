// One run of a kernel, described for any backend.
#pragma once

#include "ggml.h"
#include "shapes.h"

#include <array>
#include <vector>

namespace dspark_gpu {

enum class kernel : uint { quantize, matvec, matmul, rows, attend, merge, candidates, pick };

// Part of a tensor, or without one the backend's scratch memory.
struct region {
    const ggml_tensor * tensor = nullptr;
    size_t              offset = 0;
    size_t              size   = 0;
};

struct launch {
    kernel                          name;
    uint                            format;
    uint                            count;
    std::array<uint, 3>             grid;
    std::vector<region>             buffers;
    std::array<uint, MAX_ARGUMENTS> arguments;
};

// What computes a node: `first`, which fills the scratch memory if there is any, and then the rest in any order.
struct plan {
    size_t              scratch_bytes = 0;
    launch              first         = {};
    std::vector<launch> rest;
};

// What a backend can bind as one buffer, in bytes.
struct limits {
    size_t range     = size_t(1) << 31;
    size_t alignment = 16;
};

// True for the nodes that our kernels compute.
bool takes(const ggml_tensor * node, const limits & device);

// True if such a node's kernel can add `residual` on the way.
bool can_add(const ggml_tensor * node, const ggml_tensor * residual, const limits & device);

// `sum` is an addition to the node that can_add() has allowed, or null.
plan plan_for(const ggml_tensor * node, const ggml_tensor * sum, const limits & device);

}  // namespace dspark_gpu
