// The CPU kernels, free of ggml's tensors and threads so that tests can compile them for any instruction set.
//
// Every output is summed in one order, whatever the batch around it or the number of threads. A token's logits are
// therefore the same bits in a prompt, in a verified draft and on its own.
#pragma once

#include <cstddef>
#include <cstdint>

// The tests define DSPARK_EMULATE to run, through SIMDe, the variants that their processor lacks.
#if defined(DSPARK_EMULATE) ||                                                               \
    (defined(__AVX2__) && (defined(_MSC_VER) || (defined(__FMA__) && defined(__F16C__)))) || \
    (defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD))
#    define DSPARK_SIMD 1
#else
#    define DSPARK_SIMD 0
#endif

namespace dspark {

const char * kernel_variant();

//
// Matrix products
//

enum class weight_type { w4, w6, q4_0, q5_0, q8_0, q4_k, q5_k, q6_k, iq4_xs, iq4_nl, q4_1, q5_1 };

constexpr int TILE_TOKENS = 8;   // tokens that share one read of the weights
constexpr int PANEL_ROWS  = 16;  // rows that do not fill a panel are slow
constexpr int BAND_ROWS   = 32;  // and in a prompt, so are those that do not fill a band

struct product {
    weight_type  type;
    const char * weights;
    size_t       row_bytes;
    int64_t      n_rows;
    int64_t      width;
    int64_t      n_tokens;
    char *       inputs;   // product_input_bytes() of scratch, aligned to 64
    float *      outputs;  // [n_tokens][n_rows]
};

// Without SIMD only our own types have a kernel; ggml's are better for the rest.
constexpr bool has_product(weight_type type) {
    return DSPARK_SIMD || type == weight_type::w4 || type == weight_type::w6;
}

// Products whose types have the same form can share their rounded inputs.
constexpr weight_type input_form(weight_type type) {
    switch (type) {
        case weight_type::w4:
        case weight_type::w6:
            return weight_type::w4;
        case weight_type::q4_0:
        case weight_type::q5_0:
        case weight_type::q8_0:
            return type;
        default:
            return weight_type::q6_k;
    }
}

size_t product_input_bytes(weight_type type, int64_t width, int64_t n_tokens);

// Rounds a token's values to 8 bits, with one scale per 32. `begin` is a multiple of 256.
void quantize_inputs(const product & p, int64_t token, const float * values, int64_t begin, int64_t end);

// Prefetches the weights that follow `row_end`, or those at `next`, if the caller expects to go on there.
void multiply_rows(const product & p, int64_t row_begin, int64_t row_end, const char * next = nullptr);

}  // namespace dspark
