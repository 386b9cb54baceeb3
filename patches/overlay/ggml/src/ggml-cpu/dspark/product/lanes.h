// A product keeps one row of weights in each 32-bit lane, and gives all lanes the same inputs, so no sum crosses lanes.
//
// Its units are a step of 4 columns, which is one vector of weights, and a run of 8 steps, whose inputs share a scale.
#pragma once

#include "../simd.h"

namespace dspark::lanes {

using namespace simd;

constexpr int RUN = 32;

// One run of one token, rounded to 8 bits. A tile of tokens is laid out as [run][token].
struct run_input {
    int8_t  codes[RUN];
    float   scale;
    float   negated_sum;  // of the rounded values, from the start of the weights' group to the end of this run
    int32_t starts[2];    // what the dot products start from, to take out a zero point that all weights share
};

struct rounded_run {
    int8_t  codes[RUN];
    float   scale;
    int32_t half_sums[2];
};

// Keeps the compiler from reasoning about a number or a pointer.
template <typename T> DSPARK_INLINE T opaque(T value) {
#if defined(__GNUC__) || defined(__clang__)
    asm("" : "+r"(value));
#endif
    return value;
}

// `count` bits of each byte, from bit `from` on, moved to bit `to`.
DSPARK_INLINE ints bits_of(ints v, int from, int count, int to = 0) {
    const ints moved = from == to ? v : from > to ? shift_right(v, from - to) : shift_left(v, to - from);
    return bit_and(moved, splat8(((1 << count) - 1) << to));
}

// LANES rows of weights, as the file has them.
struct panel {
    const char * first;
    size_t       stride;

    DSPARK_INLINE panel after(size_t bytes) const { return { first + bytes, stride }; }
};

}  // namespace dspark::lanes

#if defined(__ARM_FEATURE_DOTPROD) && !defined(DSPARK_EMULATE)
#    include "arm.h"
#else
#    include "x86.h"
#endif
