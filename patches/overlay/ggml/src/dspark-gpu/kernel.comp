#version 450
// The dialect of the .inc files, in GLSL. kernels.h is the same for CUDA and HIP. A KERNEL_ macro chooses the file.

#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_GOOGLE_include_directive : require
#ifdef INTEGER_DOT
#extension GL_EXT_integer_dot_product : require
#endif

layout(constant_id = 0) const uint FORMAT = 0;
layout(constant_id = 1) const uint COUNT = 1;

#define CONSTANT const
#define FUNCTION
#define PRECISE precise
#define INOUT inout
#define UNROLL [[unroll]]
#define ROLLED [[dont_unroll]]

#include "shapes.inc"

layout(push_constant) uniform launch { uint arguments[MAX_ARGUMENTS]; };

#define WORKGROUP(threads, type, size) layout(local_size_x = threads) in; shared type tile[size];
#define INPUT(index, type, name) layout(binding = index) readonly buffer name##_buffer { type name[]; };
#define OUTPUT(index, type, name) layout(binding = index) writeonly buffer name##_buffer { type name[]; };
#define ARGUMENT(index, name) uint name = arguments[index];
#define ELEMENT(name, start, constant) name[(start) + (constant)]
#define LOAD_FOUR(at) vec4(tile[at], tile[(at) + 1], tile[(at) + 2], tile[(at) + 3])
#define STORE_FOUR(at, four) (tile[at] = (four).x, tile[(at) + 1] = (four).y, tile[(at) + 2] = (four).z, tile[(at) + 3] = (four).w)

#define thread gl_LocalInvocationID.x
#define group_x gl_WorkGroupID.x
#define group_y gl_WorkGroupID.y
#define group_z gl_WorkGroupID.z

#ifdef INTEGER_DOT
#define DOT_SUM int

int dot4(uint a, uint b, int sum) {
    return sum + dotPacked4x8EXT(int(a), int(b));
}
#else
// A lane's sums stay below 2^24, so floats give the same result.
#define DOT_SUM float

vec4 signed_bytes(uint word) {
    return vec4(ivec4(word) << ivec4(24, 16, 8, 0) >> 24);
}

float dot4(uint a, uint b, float sum) {
    const vec4 x = signed_bytes(a);
    const vec4 y = signed_bytes(b);
    return fma(x.x, y.x, fma(x.y, y.y, fma(x.z, y.z, fma(x.w, y.w, sum))));
}
#endif

float low_half(uint word) {
    return unpackHalf2x16(word).x;
}

uint high_product(uint a, uint b) {
    uint high, low;
    umulExtended(a, b, high, low);
    return high;
}

#if defined(KERNEL_quantize)
#include "kernels/quantize.inc"
#elif defined(KERNEL_matvec)
#include "kernels/matvec.inc"
#elif defined(KERNEL_matmul)
#include "kernels/matmul.inc"
#elif defined(KERNEL_expand)
#include "kernels/expand.inc"
#elif defined(KERNEL_rows)
#include "kernels/rows.inc"
#elif defined(KERNEL_attend)
#include "kernels/attend.inc"
#elif defined(KERNEL_merge)
#include "kernels/merge.inc"
#elif defined(KERNEL_candidates)
#include "kernels/candidates.inc"
#elif defined(KERNEL_pick)
#include "kernels/pick.inc"
#endif

void main() {
    run();
}
