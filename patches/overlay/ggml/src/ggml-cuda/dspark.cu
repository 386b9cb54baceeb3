#include "dspark.cuh"

#define DSPARK_DEVICE __device__ __forceinline__

namespace dspark_gpu {

DSPARK_DEVICE void barrier() {
    __syncthreads();
}

DSPARK_DEVICE int dot4(uint32_t a, uint32_t b, int sum) {
    return ggml_cuda_dp4a(a, b, sum);
}

DSPARK_DEVICE float low_half(uint32_t word) {
    return __half2float(__ushort_as_half(static_cast<unsigned short>(word)));
}

DSPARK_DEVICE uint32_t high_product(uint32_t a, uint32_t b) {
    return __umulhi(a, b);
}

DSPARK_DEVICE float uintBitsToFloat(uint32_t bits) {
    return __uint_as_float(bits);
}

DSPARK_DEVICE uint32_t floatBitsToUint(float value) {
    return __float_as_uint(value);
}

}  // namespace dspark_gpu

#include "dspark-gpu/kernels.h"

template <typename Kernel>
static __global__ void __launch_bounds__(Kernel::THREADS) dspark_entry(const dspark_gpu::bindings bound) {
    __shared__ uint4 shared[(Kernel::SHARED_BYTES + 15) / 16];
    // On Hopper and later, a kernel is launched while the one before it runs, and waits here.
    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();
    Kernel{
        { bound, shared, threadIdx.x, blockIdx.x, blockIdx.y, blockIdx.z }
    }.run();
}

struct dspark_runner {
    const dspark_gpu::launch & job;
    void *                     scratch;
    cudaStream_t               stream;

    template <typename Kernel> void run() const {
        const dim3 grid(job.grid[0], job.grid[1], job.grid[2]);
        ggml_cuda_kernel_launch(dspark_entry<Kernel>, { grid, dim3(Kernel::THREADS), 0, stream },
                                dspark_gpu::bindings_of(job, scratch));
    }
};

bool ggml_cuda_dspark_takes(const ggml_tensor * node) {
    return dspark_gpu::takes(node, {});
}

// A pool is a stack. Stock's nodes give back all that they take, so what is held is on top whenever a node starts.
void * ggml_cuda_dspark_pass::replace_scratch(size_t bytes) {
    held.reset();
    return held.emplace(ctx.pool(), bytes).get();
}

void ggml_cuda_dspark_pass::run(const dspark_gpu::launch & job, void * memory) {
    dspark_gpu::run_kernel(job, dspark_runner{ job, memory, ctx.stream() });
}

void ggml_cuda_dspark_pass::multiply(ggml_tensor * node) {
    stock(ctx, node->src[0], node->src[1], node);
}
