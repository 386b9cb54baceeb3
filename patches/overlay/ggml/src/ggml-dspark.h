// All that the files of ggml's core call: the row functions of the W4 and W6 types, and lazy zeroing.
#pragma once

#include "ggml-dspark-blocks.h"
#include "ggml.h"

#ifdef __cplusplus
extern "C" {
#endif

void dspark_dequantize_row_w4(const void * blocks, float * values, int64_t n_values);
void dspark_dequantize_row_w6(const void * blocks, float * values, int64_t n_values);

// False if a scale is not finite.
bool dspark_validate_blocks(enum ggml_type type, const void * blocks, size_t n_blocks);

// For memory from malloc and its kin alone. False if the caller has to zero it.
bool ggml_dspark_zero_lazily(void * data, size_t size);

#ifdef __cplusplus
}
#endif
