// Reads lanes of weights in the type FORMAT. ggml-dspark-blocks.h has the layout of ours.
#include "lane.inc"

INPUT(0, uint16_t, weights)  // blocks are aligned to no more than that

CONSTANT uint NIBBLES = 0x0f0f0f0fu;

FUNCTION uint half_word(uint start, uint constant) {
    return uint(ELEMENT(weights, start, constant));
}

FUNCTION uint word(uint start, uint constant) {
    return half_word(start, constant) | half_word(start, constant + 1) << 16;
}

// Two low words and one high word hold four steps.
FUNCTION uvec4 four_steps(uint block, uint place, uint part) {
    const uint a = word(block + 2 * place, 32 * part);
    const uint b = word(block + 2 * place, 32 * part + 16);

    uvec4 steps = uvec4(a & NIBBLES, a >> 4 & NIBBLES, b & NIBBLES, b >> 4 & NIBBLES);
    if (FORMAT == FORMAT_W6) {
        const uint high = word(block + 2 * place, 64 + 16 * part);
        UNROLL for (uint i = 0; i < 4; ++i) {
            steps[i] |= (high >> 2 * i & 0x03030303u) << 4;
        }
    }
    return steps;
}

CONSTANT uint SCALES = FORMAT == FORMAT_W6 ? 96u : 64u;  // where they start in a block of ours

FUNCTION uint our_block(uint row_start, uint index) {
    return row_start + index / 8 * (SCALES + 3);
}

// As F16.
FUNCTION uint our_scale(uint row_start, uint index) {
    return half_word(our_block(row_start, index) + index % 8 / 4, SCALES);
}

FUNCTION lane our_lane(uint row_start, uint index) {
    const uint block = our_block(row_start, index);
    const uint place = index % 8;

    lane result;
    result.first  = four_steps(block, place, 0u);
    result.second = four_steps(block, place, 1u);
    result.scale  = low_half(our_scale(row_start, index));
    result.offset = float(half_word(block, SCALES + 2) >> place / 4 * 8 & 0xffu);
    return result;
}

// Four bits, each moved to bit 4 of a byte.
FUNCTION uint fifth_bits(uint bits) {
    return ((bits & 15u) * 0x00204081u & 0x01010101u) << 4;
}

FUNCTION lane stock_lane(uint row_start, uint index) {
    const uint block = row_start + index * (FORMAT == FORMAT_Q8_0 ? Q8_0_WORDS : FORMAT == FORMAT_Q5_0 ? 11u : 9u);
    const uint codes = FORMAT == FORMAT_Q5_0 ? 3u : 1u;
    const uint high  = FORMAT == FORMAT_Q5_0 ? word(block, 1u) : 0u;

    lane result;
    UNROLL for (uint i = 0; i < 4; ++i) {
        const uint both = word(block, codes + 2 * i);
        if (FORMAT == FORMAT_Q8_0) {
            result.first[i]  = both;
            result.second[i] = word(block, codes + 2 * i + 8);
        } else {
            result.first[i]  = (both & NIBBLES) | fifth_bits(high >> 4 * i);
            result.second[i] = (both >> 4 & NIBBLES) | fifth_bits(high >> (4 * i + 16));
        }
    }
    result.scale  = low_half(half_word(block, 0u));
    result.offset = FORMAT == FORMAT_Q8_0 ? 0.0f : FORMAT == FORMAT_Q5_0 ? 16.0f : 8.0f;
    return result;
}

// `row_start` counts 16-bit words.
FUNCTION lane weight_lane(uint row_start, uint index) {
    if (FORMAT == FORMAT_W4 || FORMAT == FORMAT_W6) {
        return our_lane(row_start, index);
    }
    return stock_lane(row_start, index);
}
