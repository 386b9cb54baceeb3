// Our kernels for CUDA and HIP. See ../dspark-gpu.
#pragma once

#include "common.cuh"

bool ggml_cuda_dspark_takes(const ggml_tensor * node);

void ggml_cuda_dspark_compute(ggml_backend_cuda_context & ctx, const ggml_tensor * node);
