// Takes the place of the compiler's header, so that code for AVX-512 runs on any x86 processor.
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#ifndef _mm512_shuffle_i64x2  // missing in SIMDe 0.7. Both move whole 128-bit lanes.
#    define _mm512_shuffle_i64x2 _mm512_shuffle_i32x4
#endif

// A function's target attribute would let the compiler use the real instructions.
#define target(features) unused
