// The dialect of the .inc files, in C++: each kernel becomes a class, and each thread one of its objects. kernel.comp is
// the same for Vulkan.
//
// The includer defines DSPARK_DEVICE, the qualifiers of a device function, and first declares in this namespace:
// barrier(), dot4(), low_half(), high_product(), uintBitsToFloat() and floatBitsToUint().
#pragma once

#include "launch.h"

#include <utility>

namespace dspark_gpu {

struct alignas(16) uvec4 {
    uint x, y, z, w;

    uvec4() = default;

    DSPARK_DEVICE uvec4(uint x, uint y, uint z, uint w) : x(x), y(y), z(z), w(w) {}

    DSPARK_DEVICE uint & operator[](uint i) { return i == 0 ? x : i == 1 ? y : i == 2 ? z : w; }

    DSPARK_DEVICE uint operator[](uint i) const { return i == 0 ? x : i == 1 ? y : i == 2 ? z : w; }
};

struct alignas(16) vec4 {
    float parts[4];

    DSPARK_DEVICE float & operator[](uint i) { return parts[i]; }

    DSPARK_DEVICE float operator[](uint i) const { return parts[i]; }
};

struct bindings {
    void * buffers[MAX_BUFFERS];
    uint   arguments[MAX_ARGUMENTS];
};

struct invocation : bindings {
    void * shared;
    uint   thread, group_x, group_y, group_z;

    DSPARK_DEVICE static uint min(uint a, uint b) { return a < b ? a : b; }

    DSPARK_DEVICE static float min(float a, float b) { return fminf(a, b); }

    DSPARK_DEVICE static float max(float a, float b) { return fmaxf(a, b); }

    DSPARK_DEVICE static float abs(float a) { return fabsf(a); }

    DSPARK_DEVICE static float fma(float a, float b, float c) { return fmaf(a, b, c); }

    DSPARK_DEVICE static float sqrt(float a) { return sqrtf(a); }

    DSPARK_DEVICE static float exp(float a) { return expf(a); }

    DSPARK_DEVICE static float log(float a) { return logf(a); }

    DSPARK_DEVICE static float roundEven(float a) { return rintf(a); }
};

#define CONSTANT static constexpr
#define FUNCTION DSPARK_DEVICE
#define PRECISE
#define INOUT
#define DOT_SUM int
#if defined(__CUDACC__) || defined(__clang__)
#    define UNROLL _Pragma("unroll")
#    define ROLLED _Pragma("unroll 1")
#else
#    define UNROLL
#    define ROLLED
#endif

#define WORKGROUP(threads, type, size)                          \
    static constexpr uint THREADS      = threads;               \
    static constexpr uint SHARED_BYTES = sizeof(type) * (size); \
    type * const          tile         = static_cast<type *>(shared);
#define INPUT(index, type, name)  const type * const name = static_cast<const type *>(buffers[index]);
#define OUTPUT(index, type, name) type * const name = static_cast<type *>(buffers[index]);
#define ARGUMENT(index, name)     const uint name = arguments[index];

// Added to a pointer, the constant cannot wrap, so neighbouring loads share an address and merge.
#define ELEMENT(name, start, constant) (name + (start))[constant]

// Four floats of the tile at once. `at` is a multiple of 4.
#define LOAD_FOUR(at)        (*reinterpret_cast<const vec4 *>(tile + (at)))
#define STORE_FOUR(at, four) (*reinterpret_cast<vec4 *>(tile + (at)) = (four))

template <uint FORMAT> struct quantize_kernel : invocation {
#include "kernels/quantize.inc"
};

template <uint FORMAT, uint COUNT> struct matvec_kernel : invocation {
#include "kernels/matvec.inc"
};

template <uint FORMAT> struct matmul_kernel : invocation {
#include "kernels/matmul.inc"
};

template <uint FORMAT> struct expand_kernel : invocation {
#include "kernels/expand.inc"
};

template <uint FORMAT> struct rows_kernel : invocation {
#include "kernels/rows.inc"
};

template <uint FORMAT, uint COUNT> struct attend_kernel : invocation {
#include "kernels/attend.inc"
};

struct merge_kernel : invocation {
#include "kernels/merge.inc"
};

struct candidates_kernel : invocation {
#include "kernels/candidates.inc"
};

struct pick_kernel : invocation {
#include "kernels/pick.inc"
};

#undef CONSTANT
#undef FUNCTION
#undef PRECISE
#undef INOUT
#undef DOT_SUM
#undef UNROLL
#undef ROLLED
#undef WORKGROUP
#undef INPUT
#undef OUTPUT
#undef ARGUMENT
#undef ELEMENT
#undef LOAD_FOUR
#undef STORE_FOUR

template <uint N> using below = std::make_integer_sequence<uint, N>;

// Runs the kernel for the launch's format, which is FIRST or later, and its count.
template <template <uint, uint> class Kernel, uint FIRST, typename Runner, uint... I>
void run_counted(const launch & job, const Runner & runner, std::integer_sequence<uint, I...>) {
    const uint wanted = (job.format - FIRST) * MAX_COUNT + job.count - 1;
    ((I == wanted ? runner.template run<Kernel<FIRST + I / MAX_COUNT, I % MAX_COUNT + 1>>() : void()), ...);
}

template <template <uint> class Kernel, typename Runner, uint... I>
void run_format(const launch & job, const Runner & runner, std::integer_sequence<uint, I...>) {
    ((I == job.format ? runner.template run<Kernel<I>>() : void()), ...);
}

// Calls `runner.run<Kernel>()` with the class that the launch names.
template <typename Runner> void run_kernel(const launch & job, const Runner & runner) {
    switch (job.name) {
        case kernel::quantize:
            return run_format<quantize_kernel>(job, runner, below<N_SOURCES>());
        case kernel::matvec:
            return run_counted<matvec_kernel, 0>(job, runner, below<N_FORMATS * MAX_COUNT>());
        case kernel::matmul:
            return run_format<matmul_kernel>(job, runner, below<N_FORMATS>());
        case kernel::expand:
            return run_format<expand_kernel>(job, runner, below<FORMAT_W6 + 1>());
        case kernel::rows:
            return run_format<rows_kernel>(job, runner, below<N_FORMATS>());
        case kernel::attend:
            static_assert(FORMAT_F16 == FORMAT_Q8_0 + 1);
            return run_counted<attend_kernel, FORMAT_Q8_0>(job, runner, below<2 * MAX_COUNT>());
        case kernel::merge:
            return runner.template run<merge_kernel>();
        case kernel::candidates:
            return runner.template run<candidates_kernel>();
        case kernel::pick:
            return runner.template run<pick_kernel>();
    }
}

// For backends whose tensors have addresses.
inline bindings bindings_of(const launch & job, void * scratch) {
    bindings result = {};
    for (size_t i = 0; i < job.buffers.size(); ++i) {
        const region & part = job.buffers[i];
        result.buffers[i]   = static_cast<char *>(part.tensor ? part.tensor->data : scratch) + part.offset;
    }
    for (uint i = 0; i < MAX_ARGUMENTS; ++i) {
        result.arguments[i] = job.arguments[i];
    }
    return result;
}

}  // namespace dspark_gpu
