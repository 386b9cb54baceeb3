// Products with W4 and W6 weights in plain C++, for processors that have no SIMD kernel.
#include "kernels.h"

#if !DSPARK_SIMD

#    include "ggml-dspark-blocks.h"

#    include <algorithm>
#    include <cmath>

namespace dspark {

namespace {

struct input {
    int8_t codes[32];
    float  scale;
};

float half_to_float(uint16_t half) {
    const int   exponent = half >> 10 & 31;
    const int   mantissa = half & 1023;
    const float size     = exponent ? std::ldexp(1024.0f + mantissa, exponent - 25) : std::ldexp(1.0f * mantissa, -24);
    return half & 0x8000 ? -size : size;
}

template <typename Block, int (*code)(const Block *, int)> void multiply_row(const product & p, int64_t row) {
    const Block * blocks = reinterpret_cast<const Block *>(p.weights + row * p.row_bytes);
    const input * inputs = reinterpret_cast<const input *>(p.inputs);

    for (int64_t token = 0; token < p.n_tokens; ++token) {
        p.outputs[token * p.n_rows + row] = 0.0f;
    }
    for (int64_t start = 0; start < p.width; start += 32) {
        const Block & block = blocks[start / DSPARK_BLOCK];
        const int     first = start % DSPARK_BLOCK;
        const float   scale = half_to_float(block.scale[first / DSPARK_GROUP]);

        int8_t weights[32];
        for (int i = 0; i < 32; ++i) {
            weights[i] = code(&block, first + i) - block.zero[first / DSPARK_GROUP];
        }
        for (int64_t token = 0; token < p.n_tokens; ++token) {
            const input & x   = inputs[(token * p.width + start) / 32];
            int32_t       dot = 0;
            for (int i = 0; i < 32; ++i) {
                dot += weights[i] * x.codes[i];
            }
            float & sum = p.outputs[token * p.n_rows + row];
            sum         = std::fma(scale * x.scale, static_cast<float>(dot), sum);
        }
    }
}

}  // namespace

const char * kernel_variant() {
    return "plain";
}

size_t product_input_bytes(weight_type, int64_t width, int64_t n_tokens) {
    return sizeof(input) * (width / 32) * n_tokens;
}

void quantize_inputs(const product & p, int64_t token, const float * values, int64_t begin, int64_t end) {
    for (int64_t start = begin; start < end; start += 32) {
        input & out = reinterpret_cast<input *>(p.inputs)[(token * p.width + start) / 32];
        float   top = 0.0f;
        for (int i = 0; i < 32; ++i) {
            top = std::max(top, std::fabs(values[start + i]));
        }
        const float inverse = top > 1e-30f ? 127.0f / top : 0.0f;
        for (int i = 0; i < 32; ++i) {
            out.codes[i] = static_cast<int8_t>(std::nearbyint(values[start + i] * inverse));
        }
        out.scale = top / 127.0f;
    }
}

void multiply_rows(const product & p, int64_t row_begin, int64_t row_end, const char * /* next */) {
    for (int64_t row = row_begin; row < row_end; ++row) {
        if (p.type == weight_type::w4) {
            multiply_row<dspark_block_w4, dspark_code_w4>(p, row);
        } else {
            multiply_row<dspark_block_w6, dspark_code_w6>(p, row);
        }
    }
}

}  // namespace dspark

#endif
