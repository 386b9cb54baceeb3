// The vector operations that the kernels are written in: those of this processor, and what is built from them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <initializer_list>

#if defined(DSPARK_EMULATE)
#    define DSPARK_INLINE inline
#    define DSPARK_UNROLL
#    define DSPARK_LOOP
#elif defined(__GNUC__) || defined(__clang__)
#    define DSPARK_INLINE inline __attribute__((always_inline))
#    define DSPARK_UNROLL _Pragma("GCC unroll 16")
#    define DSPARK_LOOP   _Pragma("GCC unroll 1")
#else
#    define DSPARK_INLINE __forceinline
#    define DSPARK_UNROLL
#    define DSPARK_LOOP
#endif

namespace dspark::simd {

template <typename T> DSPARK_INLINE T read(const void * p) {
    T value;
    memcpy(&value, p, sizeof(T));
    return value;
}

}  // namespace dspark::simd

#if defined(__ARM_FEATURE_DOTPROD) && !defined(DSPARK_EMULATE)
#    include "simd-arm.h"
#else
#    include "simd-x86.h"
#endif

namespace dspark::simd {

DSPARK_INLINE void store_first(float * p, floats v, int count) {
    if (count >= LANES) {
        store(p, v);
    } else {
        memcpy(p, &v, count * sizeof(float));
    }
}

DSPARK_INLINE void transpose_words(const char * const * rows, size_t offset, ints * out) {
    transpose_words([&](int row) { return rows[row] + offset; }, out);
}

DSPARK_INLINE float sum_lanes(floats v) {
    return HALVES == 1 ? sum8(half_of(v, 0)) : sum8(half_of(v, 0)) + sum8(half_of(v, 1));
}

DSPARK_INLINE float max_lanes(floats v) {
    return std::max(max8(half_of(v, 0)), max8(half_of(v, HALVES - 1)));
}

// Added to a small float, it leaves the nearest integer in the low bits.
constexpr float ROUNDER = 0x1.8p23f;

// 2^x for x <= 0, to about 4e-6. Exactly 0 below -31.5, so that no later product is denormal, which is slow.
DSPARK_INLINE floats exp2_negative(floats x) {
    constexpr float UNBIAS = 0x1p95f;  // a float's exponent is biased by 127, not 32

    x                     = max(splat(-32.0f), x);
    const floats shifted  = add(x, splat(ROUNDER + 32.0f));
    const floats fraction = sub(x, sub(shifted, splat(ROUNDER + 32.0f)));

    floats series = splat(UNBIAS * 0.00958285f);
    DSPARK_UNROLL
    for (float term : { 0.05590643f, 0.24024099f, 0.69312419f, 1.0f }) {
        series = fma(series, fraction, splat(UNBIAS * term));
    }
    return mul(series, as_floats(shift_left(as_ints(shifted), 23)));
}

}  // namespace dspark::simd
