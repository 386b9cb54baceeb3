// The names that ggml's common.cuh and ggml-cuda.cu mention, so that they compile without ROCm's BLAS. Nothing links to them.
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

enum hipblasDatatype_t { HIPBLAS_R_16B, HIPBLAS_R_16F, HIPBLAS_R_32F };

enum { HIPBLAS_GEMM_DEFAULT, HIPBLAS_OP_N, HIPBLAS_OP_T };

hipblasStatus_t hipblasCreate(hipblasHandle_t *);
hipblasStatus_t hipblasDestroy(hipblasHandle_t);
hipblasStatus_t hipblasSetStream(hipblasHandle_t, hipStream_t);

// Our patches touch no call of these, so their arguments go unchecked.
hipblasStatus_t hipblasSgemm(hipblasHandle_t, ...);
hipblasStatus_t hipblasGemmEx(hipblasHandle_t, ...);
hipblasStatus_t hipblasGemmBatchedEx(hipblasHandle_t, ...);
hipblasStatus_t hipblasGemmStridedBatchedEx(hipblasHandle_t, ...);

// Newer than HIP 6.2, and only named in a typedef.
struct __hip_fp8_e4m3;
