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

}  // namespace dspark::simd
