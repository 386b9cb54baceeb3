// The kernels behind a C interface, for test_kernels.py.
#include "kernels.h"

#include <algorithm>
#include <vector>

namespace {

struct alignas(64) line {
    char bytes[64];
};

// Filled with NaN, so that reading what was never written shows.
std::vector<line> scratch(size_t n_bytes) {
    line poison;
    std::fill(poison.bytes, poison.bytes + 64, '\xff');
    return std::vector<line>(n_bytes / 64 + 1, poison);
}

}  // namespace

extern "C" {

const char * variant() {
    return dspark::kernel_variant();
}

// Rows are cut at `split`, as between two threads.
void multiply(int type, const char * weights, int row_bytes, int n_rows, int width, const float * inputs, int n_tokens,
              float * outputs, int split) {
    const auto kind   = static_cast<dspark::weight_type>(type);
    auto       buffer = scratch(dspark::product_input_bytes(kind, width, n_tokens));

    const dspark::product p = { kind, weights, size_t(row_bytes), n_rows, width, n_tokens, buffer[0].bytes, outputs };
    for (int token = 0; token < n_tokens; ++token) {
        dspark::quantize_inputs(p, token, inputs + token * width, 0, 256);
        dspark::quantize_inputs(p, token, inputs + token * width, 256, width);
    }
    dspark::multiply_rows(p, split, n_rows);
    dspark::multiply_rows(p, 0, split);
}

#if DSPARK_SIMD
void attend(const char * queries, const char * keys, const char * values, const char * mask, const int32_t * cells,
            int n_columns, int n_tokens, int n_heads, int head_size, float scale, char * outputs, int n_parts) {
    const size_t head = head_size * sizeof(float);

    const dspark::attention a = { queries,   n_heads * head, head,     keys,    head / 2,  values, head / 2, mask,
                                  2u * n_columns, cells,     n_columns, n_tokens, n_heads, head_size, scale,  outputs,
                                  n_heads * head };
    auto work = scratch(dspark::attention_scratch_bytes(a));
    if (n_parts == 1) {
        return dspark::attend(a, work[0].bytes);
    }
    auto    buffer   = scratch(dspark::attention_partial_bytes(a));
    float * partials = reinterpret_cast<float *>(buffer.data());
    for (int part = 0; part < n_parts; ++part) {
        dspark::attend_part(a, work[0].bytes, partials, part, n_parts);
    }
    for (int part = 0; part < n_parts; ++part) {
        dspark::attend_merge(a, partials, part, n_parts);
    }
}
#endif
}
