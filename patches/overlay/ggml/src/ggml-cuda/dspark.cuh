// Our kernels for CUDA and HIP. See ../dspark-gpu.
#pragma once

#include "common.cuh"
#include "dspark-gpu/pass.h"

#include <optional>

bool ggml_cuda_dspark_takes(const ggml_tensor * node);

class ggml_cuda_dspark_pass final : public dspark_gpu::pass {
  public:
    using product = void(ggml_backend_cuda_context &, const ggml_tensor *, const ggml_tensor *, ggml_tensor *);

    ggml_cuda_dspark_pass(ggml_backend_cuda_context & ctx, product & stock, bool may_fuse) :
        pass({}, may_fuse),
        ctx(ctx),
        stock(stock) {}

  private:
    void * replace_scratch(size_t bytes) override;
    void   run(const dspark_gpu::launch & job, void * memory) override;
    void   multiply(ggml_tensor * node) override;

    ggml_backend_cuda_context &               ctx;
    product &                                 stock;
    std::optional<ggml_cuda_pool_alloc<char>> held;
};
