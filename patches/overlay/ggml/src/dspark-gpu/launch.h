// One run of a kernel, described for any backend.
#pragma once

#include "ggml.h"
#include "shapes.h"

#include <array>
#include <vector>

namespace dspark_gpu {

enum class kernel : uint { quantize, matvec, matmul, expand, rows, attend, merge, candidates, pick };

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
    bool                is_for_stock = false;  // the scratch memory then holds the weights of a stock_product
};

// A product as stock's kernels can compute it, with its weights as Q8_0 at `data`.
struct stock_product {
    stock_product(const ggml_tensor * original, void * data);
    stock_product(const stock_product &) = delete;

    ggml_tensor weights, node;
};

// In bytes.
struct limits {
    size_t range     = size_t(1) << 31;  // that a backend can bind as one buffer
    size_t alignment = 16;
    size_t shared    = 32 << 10;         // for one workgroup. No kernel of ours takes more than this
    size_t copy      = 128 << 20;        // of a stock_product's weights, which leaves out an output head
};

// True for the nodes that our kernels compute.
bool takes(const ggml_tensor * node, const limits & device);

// True if such a node's kernel can compute `next` on the way: an addition to it, or a SwiGLU in which it is not the gate.
bool can_fuse(const ggml_tensor * node, const ggml_tensor * next, const limits & device);

// `next` is a node that can_fuse() has allowed, or null.
plan plan_for(const ggml_tensor * node, const ggml_tensor * next, const limits & device);

// The tensor that the plan rounds into the scratch memory, or null. Another product with that input can use it as it is.
const ggml_tensor * rounded_by(const plan & jobs);

}  // namespace dspark_gpu
