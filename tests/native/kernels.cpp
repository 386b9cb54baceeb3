// Runs the products for test_kernels.py.
#include "kernels.h"

#include "calls.h"

#include <cmath>

namespace {

// Rows are cut at `split`, as between two threads.
std::vector<float> multiply() {
    const auto kind  = static_cast<dspark::weight_type>(number());
    const int  width = number(), n_rows = number(), split = number();
    const auto weights  = array<char>();
    const auto inputs   = array<float>();
    const int  n_tokens = inputs.size() / width;

    auto               buffer = scratch(dspark::product_input_bytes(kind, width, n_tokens));
    std::vector<float> outputs(n_tokens * n_rows, NAN);

    const dspark::product p = { kind,  weights.data(), weights.size() / n_rows, n_rows,
                                width, n_tokens,       bytes(buffer),           outputs.data() };
    for (int token = 0; token < n_tokens; ++token) {
        dspark::quantize_inputs(p, token, inputs.data() + token * width, 0, 256);
        dspark::quantize_inputs(p, token, inputs.data() + token * width, 256, width);
    }
    dspark::multiply_rows(p, split, n_rows);
    dspark::multiply_rows(p, 0, split, p.weights);
    return outputs;
}

}  // namespace

int main() {
    answer_calls(dspark::kernel_variant(), { { "multiply", multiply } });
}
