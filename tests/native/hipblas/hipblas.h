// The names that ggml's common.cuh mentions, so that our kernels compile without ROCm's BLAS. They use none of them.
#pragma once

using hipblasHandle_t = void *;

enum hipblasStatus_t {
    HIPBLAS_STATUS_SUCCESS,
    HIPBLAS_STATUS_ALLOC_FAILED,
    HIPBLAS_STATUS_ARCH_MISMATCH,
    HIPBLAS_STATUS_EXECUTION_FAILED,
    HIPBLAS_STATUS_INTERNAL_ERROR,
    HIPBLAS_STATUS_INVALID_VALUE,
    HIPBLAS_STATUS_MAPPING_ERROR,
    HIPBLAS_STATUS_NOT_INITIALIZED,
    HIPBLAS_STATUS_NOT_SUPPORTED,
};

hipblasStatus_t hipblasCreate(hipblasHandle_t *);
hipblasStatus_t hipblasSetStream(hipblasHandle_t, hipStream_t);

// Newer than HIP 6.2, and only named in a typedef.
struct __hip_fp8_e4m3;
