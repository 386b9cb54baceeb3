// The vector operations that the kernels are written in: those of this processor, and what is built from them.
#pragma once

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

struct quantized32 {
    int8_t  codes[32];
    float   scale;
    int32_t sum;
};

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

// e^x for x <= 0, to about 2e-7. Exactly 0 below -55.2, so that no later product is denormal, which is slow.
DSPARK_INLINE floats exp_negative(floats x) {
    constexpr float ROUNDER = 12582912.0f + 80.0f;  // adding it leaves round(y) + 80 in the low bits
    constexpr float UNBIAS  = 0x1p47f;              // a float's exponent is biased by 127, not 80

    x                    = max(splat(-55.5f), x);
    const floats shifted = fma(x, splat(1.44269504f), splat(ROUNDER));
    const floats n       = sub(shifted, splat(ROUNDER));
    const floats r       = fma(n, splat(-1.42860677e-6f), fma(n, splat(-0.693145752f), x));

    floats series = splat(UNBIAS / 720);
    for (float term : { 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f }) {
        series = fma(series, r, splat(UNBIAS * term));
    }
    return mul(series, as_floats(shift_left(read<ints>(&shifted), 23)));
}

// Spreads bits `first` to `first + 3` of each lane over its four bytes, as bit 4 of each.
DSPARK_INLINE ints spread_bits(ints v, int first) {
    const ints nibble = bit_and(shift_right(v, first), splat32(15));
    return bit_and(mul32(nibble, splat32(0x02040810)), splat8(0x10));
}

}  // namespace dspark::simd
