// Where a product keeps its rounded inputs.
#pragma once

#include "kernels.h"

#include <algorithm>

namespace dspark {

// The inputs of up to TILE_TOKENS tokens from `first_token` on, laid out as [block][token].
template <typename Input> struct input_tile {
    const int64_t n_blocks;
    const int     n_tokens;
    Input * const inputs;

    input_tile(const product & p, int64_t first_token, int block_values) :
        n_blocks(p.width / block_values),
        n_tokens(static_cast<int>(std::min<int64_t>(TILE_TOKENS, p.n_tokens - first_token))),
        inputs(reinterpret_cast<Input *>(p.inputs) + first_token * n_blocks) {}

    Input * at(int64_t block) const { return inputs + block * n_tokens; }
};

}  // namespace dspark
