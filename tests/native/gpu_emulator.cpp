// Runs the CUDA and HIP kernels on the CPU. Each thread of a workgroup is a fibre, which yields at a barrier.
#include "ggml.h"

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <vector>

#define DSPARK_DEVICE inline

namespace dspark_gpu {

static ucontext_t   scheduler;
static ucontext_t * running;

static void barrier() {
    swapcontext(running, &scheduler);
}

static int dot4(uint32_t a, uint32_t b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) {
        sum += int8_t(a >> shift) * int8_t(b >> shift);
    }
    return sum;
}

static float low_half(uint32_t word) {
    return ggml_fp16_to_fp32(word & 0xffff);
}

static uint32_t high_product(uint32_t a, uint32_t b) {
    return uint64_t(a) * b >> 32;
}

static float uintBitsToFloat(uint32_t bits) {
    return __builtin_bit_cast(float, bits);
}

static uint32_t floatBitsToUint(float value) {
    return __builtin_bit_cast(uint32_t, value);
}

}  // namespace dspark_gpu

#include "dspark-gpu/kernels.h"
#include "dspark-gpu/pass.h"

using namespace dspark_gpu;

namespace {

constexpr size_t STACK_BYTES = 32 << 10;

std::function<void(uint)> body;
std::vector<bool>         has_ended;

void fibre(uint thread) {
    body(thread);
    has_ended[thread] = true;
}

// Threads take turns in an order that alternates between workgroups, so that a missing barrier shows.
void run_workgroup(uint n_threads, bool backwards) {
    static std::vector<char>       stacks(1024 * STACK_BYTES);
    static std::vector<ucontext_t> fibres(1024);

    has_ended.assign(n_threads, false);
    for (uint thread = 0; thread < n_threads; ++thread) {
        getcontext(&fibres[thread]);
        fibres[thread].uc_stack.ss_sp   = &stacks[thread * STACK_BYTES];
        fibres[thread].uc_stack.ss_size = STACK_BYTES;
        fibres[thread].uc_link          = &scheduler;
        makecontext(&fibres[thread], reinterpret_cast<void (*)()>(fibre), 1, thread);
    }
    for (uint n_left = n_threads; n_left > 0;) {
        for (uint turn = 0; turn < n_threads; ++turn) {
            const uint thread = backwards ? n_threads - 1 - turn : turn;
            if (!has_ended[thread]) {
                swapcontext(&scheduler, running = &fibres[thread]);
                n_left -= has_ended[thread];
            }
        }
    }
}

struct runner {
    const launch & job;
    void *         scratch;

    template <typename Kernel> void run() const {
        const bindings bound = bindings_of(job, scratch);
        for (uint group = 0; group < job.grid[0] * job.grid[1] * job.grid[2]; ++group) {
            const uint x = group % job.grid[0], y = group / job.grid[0] % job.grid[1], z = group / job.grid[0] / job.grid[1];

            std::vector<uvec4> shared(Kernel::SHARED_BYTES / 16 + 1, uvec4(~0u, ~0u, ~0u, ~0u));  // NaN until written
            body = [&](uint thread) { Kernel{ { bound, shared.data(), thread, x, y, z } }.run(); };
            run_workgroup(Kernel::THREADS, group % 2);
        }
    }
};

using on_node   = void (*)(ggml_tensor *);
using on_launch = void (*)(uint kernel, uint n_workgroups);

struct emulated_pass : pass {
    emulated_pass(size_t range, on_node stock, on_launch launched) : pass({ range }, true), stock(stock), launched(launched) {}

    void * replace_scratch(size_t bytes) override {
        held.assign(bytes / 16 + 1, uvec4(~0u, ~0u, ~0u, ~0u));
        return held.data();
    }

    void run(const launch & job, void * memory) override {
        launched(uint(job.name), job.grid[0] * job.grid[1] * job.grid[2]);
        run_kernel(job, runner{ job, memory });
    }

    void multiply(ggml_tensor * product) override { stock(product); }

    on_node            stock;
    on_launch          launched;
    std::vector<uvec4> held;
};

}  // namespace

// `range` is the most that one buffer may hold, and `stock` computes what our kernels leave.
extern "C" void emulate(const ggml_cgraph * graph, size_t range, on_node stock, on_launch launched) {
    emulated_pass ours(range, stock, launched);
    for (int index = 0; index < graph->n_nodes;) {
        const int n_computed = ours.compute(graph, index, 0);
        if (n_computed == 0) {
            stock(graph->nodes[index]);
        }
        index += std::max(n_computed, 1);
    }
}
