// Runs the kernels for test_kernels.py: a program rather than a library, so that QEMU can run it for other processors.
//
// A call is its name, its numbers, and its arrays, each after its size. The answer is the array of outputs.
#include "kernels.h"

#include <algorithm>
#include <cmath>
#include <iostream>
#include <string>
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

int number() {
    int value = 0;
    std::cin >> value;
    std::cin.get();
    return value;
}

template <typename T> std::vector<T> array() {
    std::vector<T> values(number() / sizeof(T));
    std::cin.read(reinterpret_cast<char *>(values.data()), values.size() * sizeof(T));
    return values;
}

template <typename T> char * bytes(std::vector<T> & values) {
    return reinterpret_cast<char *>(values.data());
}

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
    dspark::multiply_rows(p, 0, split);
    return outputs;
}

std::vector<float> attend() {
    const int  n_tokens = number(), n_heads = number(), head_size = number(), n_parts = number();
    const auto cache   = static_cast<dspark::cache_type>(number());
    auto       queries = array<char>(), keys = array<char>(), values = array<char>(), mask = array<char>();
    auto       cells     = array<int32_t>();
    const int  n_columns = mask.size() / 2 / n_tokens;

    std::vector<float> outputs(n_tokens * n_heads * head_size, NAN);
#if DSPARK_SIMD
    const size_t            head = head_size * sizeof(float);
    const size_t            row  = keys.size() / n_columns;
    const dspark::attention a    = {
        queries.data(),
        n_heads * head,
        head,
        keys.data(),
        row,
        values.data(),
        row,
        mask.data(),
        2u * n_columns,
        cells.empty() ? nullptr : cells.data(),
        n_columns,
        n_tokens,
        n_heads,
        head_size,
        1.0f / std::sqrt(float(head_size)),
        bytes(outputs),
        n_heads * head,
        cache,
        cache,
    };
    auto work = scratch(dspark::attention_scratch_bytes(a));
    if (n_parts == 1) {
        dspark::attend(a, bytes(work));
        return outputs;
    }
    auto    buffer   = scratch(dspark::attention_partial_bytes(a));
    float * partials = reinterpret_cast<float *>(buffer.data());
    for (int part = 0; part < n_parts; ++part) {
        dspark::attend_part(a, bytes(work), partials, part, n_parts);
    }
    for (int part = 0; part < n_parts; ++part) {
        dspark::attend_merge(a, partials, part, n_parts);
    }
#endif
    return outputs;
}

}  // namespace

int main() {
    std::ios::sync_with_stdio(false);
    std::cout << dspark::kernel_variant() << std::endl;
    for (std::string call; std::cin >> call;) {
        std::vector<float> outputs = call == "multiply" ? multiply() : attend();
        std::cout.write(bytes(outputs), outputs.size() * sizeof(float)).flush();
    }
}
