// Writes W4 or W6 weights as F16, which is what matrix cores round any quantized weights to.
#include "weights.inc"

WORKGROUP(HALVES_THREADS, uint, 1)

OUTPUT(1, uvec4, halves)

ARGUMENT(0, n_lanes)

// A thread takes a quarter of a lane, so that neighbours write side by side.
FUNCTION void run() {
    const uint at    = group_x * HALVES_THREADS + thread;
    const uint index = at / 4;
    if (index < n_lanes) {
        const uvec4 steps = four_steps(our_block(0u, index), index % 8, at % 4 / 2);
        const float scale = low_half(our_scale(0u, index));
        const float zero  = our_zero(0u, index);

        uvec4 eight;
        UNROLL for (uint i = 0; i < 4; ++i) {
            const uint codes = (at % 2 == 0 ? steps[i / 2] : steps[2 + i / 2]) >> i % 2 * 16;
            eight[i] = two_halves(scale * (float(codes & 0xffu) - zero), scale * (float(codes >> 8 & 0xffu) - zero));
        }
        halves[at] = eight;
    }
}
