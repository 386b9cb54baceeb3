// Reads a sketch and some hidden states from standard input, and writes their estimates.
#include "dspark/draft/sketch.h"

#include <cstdio>
#include <cstdlib>
#include <vector>

template <typename T> static std::vector<T> take(size_t count) {
    std::vector<T> values(count);
    if (fread(values.data(), sizeof(T), count, stdin) != count) {
        std::abort();
    }
    return values;
}

int main() {
    const auto header = take<int32_t>(4);
    const int  width = header[0], n_blocks = header[1], n_rows = header[2];

    dspark::head_sketch sketch = { width, nullptr, nullptr, header[3] != 0 };
    const auto          basis  = take<float>((sketch.N_DIRECTIONS + 1) * width);
    const auto          blocks = take<uint8_t>(n_blocks * sketch.block_bytes());
    sketch.basis               = basis.data();
    sketch.blocks              = blocks.data();

    std::vector<uint8_t> queries(n_rows * sketch.query_bytes());
    for (int row = 0; row < n_rows; ++row) {
        sketch.make_query(take<float>(width).data(), &queries[row * sketch.query_bytes()]);
    }
    std::vector<float> scores(n_rows * n_blocks * sketch.BLOCK_TOKENS);
    sketch.estimate(queries.data(), n_rows, 0, n_blocks, scores.data(), n_blocks * sketch.BLOCK_TOKENS);
    fwrite(scores.data(), sizeof(float), scores.size(), stdout);
}
