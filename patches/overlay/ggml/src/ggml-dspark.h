// Row functions of the W4 and W6 types, for ggml's type table.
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

#ifdef __cplusplus
}
#endif
