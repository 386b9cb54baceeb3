// Writes W4 or W6 weights as Q8_0, which holds them exactly: a lane becomes a block, with its zero point subtracted.
#include "weights.inc"

// Blocks pass through shared memory, a 16-bit word in each place, so that neighbours write whole vectors side by side.
WORKGROUP(LANE_THREADS, uint, LANE_THREADS * Q8_0_WORDS)

OUTPUT(1, uvec4, blocks)

ARGUMENT(0, n_lanes)
ARGUMENT(1, n_vectors)  // to write. Those past the last lane are zero

CONSTANT uint SIGNS         = 0x80808080u;
CONSTANT uint GROUP_VECTORS = LANE_THREADS * Q8_0_WORDS / 8;

FUNCTION void stage_codes(uint at, uint codes, uint zero) {
    const uint centred = ((codes | SIGNS) - zero * 0x01010101u) ^ SIGNS;  // no byte borrows from the next
    tile[at]           = centred & 0xffffu;
    tile[at + 1]       = centred >> 16;
}

FUNCTION void run() {
    const uint index  = min(group_x * LANE_THREADS + thread, n_lanes - 1);
    const lane source = our_lane(0u, index);

    tile[thread * Q8_0_WORDS] = our_scale(0u, index);
    UNROLL for (uint i = 0; i < 4; ++i) {
        stage_codes(thread * Q8_0_WORDS + 1 + 2 * i, source.first[i], uint(source.offset));
        stage_codes(thread * Q8_0_WORDS + 9 + 2 * i, source.second[i], uint(source.offset));
    }
    barrier();

    for (uint own = thread; own < GROUP_VECTORS; own += LANE_THREADS) {
        const uint at = group_x * GROUP_VECTORS + own;
        uvec4      words;
        UNROLL for (uint i = 0; i < 4; ++i) {
            words[i] = at * 8 < n_lanes * Q8_0_WORDS ? tile[own * 8 + 2 * i] | tile[own * 8 + 2 * i + 1] << 16 : 0u;
        }
        if (at < n_vectors) {
            blocks[at] = words;
        }
    }
}
