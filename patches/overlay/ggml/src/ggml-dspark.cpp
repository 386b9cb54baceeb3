#include "ggml-dspark.h"

#include "ggml-impl.h"

#include <algorithm>
#include <cmath>

static_assert(sizeof(dspark_block_w4) == 134 && sizeof(dspark_block_w6) == 198, "the blocks are a file format");

template <typename Block, int (*code)(const Block *, int)>
static void dequantize(const void * blocks, float * values, int64_t n_values) {
    const Block * block = static_cast<const Block *>(blocks);
    for (int64_t start = 0; start < n_values; start += DSPARK_BLOCK, ++block) {
        const float scale[2] = { GGML_FP16_TO_FP32(block->scale[0]), GGML_FP16_TO_FP32(block->scale[1]) };
        for (int i = 0; i < DSPARK_BLOCK; ++i) {
            values[start + i] = (code(block, i) - block->zero[i / DSPARK_GROUP]) * scale[i / DSPARK_GROUP];
        }
    }
}

void dspark_dequantize_row_w4(const void * blocks, float * values, int64_t n_values) {
    dequantize<dspark_block_w4, dspark_code_w4>(blocks, values, n_values);
}

void dspark_dequantize_row_w6(const void * blocks, float * values, int64_t n_values) {
    dequantize<dspark_block_w6, dspark_code_w6>(blocks, values, n_values);
}

template <typename Block> static bool scales_are_finite(const void * blocks, size_t n_blocks) {
    const Block * first = static_cast<const Block *>(blocks);
    return std::all_of(first, first + n_blocks, [](const Block & block) {
        return std::isfinite(GGML_FP16_TO_FP32(block.scale[0])) && std::isfinite(GGML_FP16_TO_FP32(block.scale[1]));
    });
}

bool dspark_validate_blocks(ggml_type type, const void * blocks, size_t n_blocks) {
    return type == GGML_TYPE_DSPARK_W4 ? scales_are_finite<dspark_block_w4>(blocks, n_blocks) :
                                         scales_are_finite<dspark_block_w6>(blocks, n_blocks);
}
