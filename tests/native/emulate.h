// x86 intrinsics through SIMDe, for the kernel variants that this processor lacks.
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

// The same instructions in their VEX encoding, which SIMDe does not name.
#undef _mm256_dpbusd_avx_epi32
#undef _mm256_dpwssd_avx_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32

#undef _mm512_madd_epi16  // SIMDe 0.7 gives this alias the wrong arguments
#define _mm512_madd_epi16 simde_mm512_madd_epi16

#ifndef _mm512_cvtepi32_ps  // missing before SIMDe 0.8
inline __m512 _mm512_cvtepi32_ps(__m512i v) {
    return __builtin_convertvector(reinterpret_cast<int32_t __attribute__((vector_size(64))) &>(v), __m512);
}
#endif

#ifndef _mm512_shuffle_f32x4  // SIMDe 0.7 has no alias for it
#    define _mm512_shuffle_f32x4 simde_mm512_shuffle_f32x4
#endif
