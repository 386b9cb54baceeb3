// The W4 and W6 blocks, as stored in GGUF files. convert/blocks.py is the reference.
//
// A block holds 256 weights (code - zero) * scale, in two groups of 128. The codes are cut into 8 lanes of 32 weights
// and 8 steps of 4: byte b of lane l in step s is weight 32*l + 4*s + b. A step is thus one 256-bit vector, and each of
// its 32-bit lanes keeps one scale through the whole block.
#pragma once

#include <stdint.h>

#define DSPARK_BLOCK 256
#define DSPARK_GROUP 128

typedef struct {
    uint8_t  low[4][32];  // low[i]: step 2*i in the low nibbles, step 2*i + 1 in the high ones
    uint16_t scale[2];    // F16
    uint8_t  zero[2];
} dspark_block_w4;

typedef struct {
    uint8_t  low[4][32];
    uint8_t  high[2][32];  // high[i]: bits 4 and 5 of steps 4*i to 4*i + 3, from the lowest bits up
    uint16_t scale[2];
    uint8_t  zero[2];
} dspark_block_w6;

static inline int dspark_byte_of(int weight) {
    return weight / 32 * 4 + weight % 4;
}

static inline int dspark_step_of(int weight) {
    return weight % 32 / 4;
}

static inline int dspark_low_bits(const uint8_t low[4][32], int weight) {
    const int step = dspark_step_of(weight);
    return low[step / 2][dspark_byte_of(weight)] >> (step % 2 * 4) & 15;
}

static inline int dspark_code_w4(const dspark_block_w4 * block, int weight) {
    return dspark_low_bits(block->low, weight);
}

static inline int dspark_code_w6(const dspark_block_w6 * block, int weight) {
    const int step = dspark_step_of(weight);
    const int high = block->high[step / 4][dspark_byte_of(weight)] >> (step % 4 * 2) & 3;
    return dspark_low_bits(block->low, weight) | high << 4;
}
