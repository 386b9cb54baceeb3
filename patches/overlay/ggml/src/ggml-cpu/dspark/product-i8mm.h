// W4 and W6 blocks for two rows and two tokens at once, with Arm's 8-bit matrix instruction.
//
// The integer sums and the float operations are those of product-grouped.h, so the results are the same bits.
#pragma once

#include "ggml-dspark-blocks.h"
#include "simd.h"

namespace dspark::i8mm {

using namespace simd;

// Half of the lanes of two tokens. For a lane and a step below 4: that step and the one 4 later, of one token, then of the other.
using paired_steps = int8_t[4][4][16];

// The first input of a pair holds the lower lanes of both, and the second the upper ones.
template <typename Input> void pair_up(Input * tile, int token, int n_tokens) {
    if ((token | 1) < n_tokens) {
        for (int lane = 0; lane < 8; ++lane) {
            for (int step = 0; step < 8; ++step) {
                int8_t * both = tile[(token & ~1) + lane / 4].paired[lane % 4][step % 4];
                memcpy(both + token % 2 * 8 + step / 4 * 4, tile[token].steps[step] + 4 * lane, 4);
            }
        }
    }
}

// An odd last token is left to the caller.
template <int BITS, int TOKENS, typename Block, typename Input>
DSPARK_INLINE void add_blocks(const Block * first, const Block * second, const Input * x, floats (*sums)[TOKENS]) {
    const Block * const blocks[2] = { first, second };

    DSPARK_UNROLL
    for (int half = 0; half < 2; ++half) {
        // by lane: 4 bytes of `step` and of the one 4 later, of one row, then of the other
        int32x4_t low[2][4], high[4] = {};
        for (int j = 0; j < 2; ++j) {
            transpose4([&](int i) { return load_words(blocks[i / 2]->low[j + i % 2 * 2], 16 * half); }, low[j]);
        }
        if constexpr (BITS == 6) {
            transpose4([&](int i) { return load_words(blocks[i / 2]->high[i % 2], 16 * half); }, high);
        }
        int8x16_t codes[4][4];
        DSPARK_UNROLL
        for (int i = 0; i < 16; ++i) {
            const int lane = i / 4, step = i % 4;
            int32x4_t code = vandq_s32(shift_words(low[step / 2][lane], step % 2 * -4), vdupq_n_s32(0x0f0f0f0f));
            if constexpr (BITS == 6) {
                code = vorrq_s32(code, vandq_s32(shift_words(high[lane], 4 - 2 * step), vdupq_n_s32(0x30303030)));
            }
            codes[lane][step] = vreinterpretq_s8_s32(code);
        }
        const auto scale_of = [&](int row) {
            return widen(vdup_n_u16(read<uint16_t>(&blocks[row]->scale[half])));
        };
        const float32x4_t scales[2] = { scale_of(0), scale_of(1) };
        const auto        part      = half ? &floats::high : &floats::low;

        DSPARK_UNROLL
        for (int pair = 0; pair + 1 < TOKENS; pair += 2) {
            int32x4_t by_lane[4] = {}, dots[4];
            DSPARK_UNROLL
            for (int i = 0; i < 16; ++i) {
                const int lane = i % 4, step = i / 4;
                by_lane[lane] =
                    vmmlaq_s32(by_lane[lane], codes[lane][step], vld1q_s8(x[pair + half].paired[lane][step]));
            }
            transpose4([&](int lane) { return by_lane[lane]; }, dots);
            DSPARK_UNROLL
            for (int i = 0; i < 4; ++i) {
                const int         row = i / 2, token = pair + i % 2;
                const float32x4_t scale = vmulq_f32(scales[row], vld1q_f32(x[token].scales + 4 * half));
                sums[row][token].*part  = vfmaq_f32(sums[row][token].*part, scale, vcvtq_f32_s32(dots[i]));
            }
            asm volatile("" ::: "memory");  // or the compiler starts every pair at once, and runs out of registers
        }
    }
}

}  // namespace dspark::i8mm
