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
    bool                is_for_stock = false;    // the scratch memory then holds the weights of a stock_product
    const ggml_tensor * rounded      = nullptr;  // what the scratch memory holds in the end, as a product reads it

    // A tensor is computed once, so only a product can find its `rounded` held already.
    bool needs_first(const ggml_tensor * held) const { return scratch_bytes > 0 && (!rounded || rounded != held); }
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

// True if such a product is left to stock's kernels, with a copy of its weights.
bool is_for_stock(const ggml_tensor * node, const limits & device);

// True if such a node's kernel can compute `next` on the way: a product's residual, or a norm's weights.
bool can_fuse(const ggml_tensor * node, const ggml_tensor * next, const limits & device);

// `next` is a node that can_fuse() has allowed, or null.
plan plan_for(const ggml_tensor * node, const ggml_tensor * next, const limits & device);

}  // namespace dspark_gpu
