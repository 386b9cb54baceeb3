// Weights times a batch that is too long for `matvec` and not for stock, in square tiles whose lanes pass through shared memory.
#include "product.inc"

CONSTANT uint SIDE  = 16;  // threads along each edge of a tile
CONSTANT uint SHARE = MATMUL_TILE / SIDE;

WORKGROUP(SIDE * SIDE, uvec4, 2 * MATMUL_DEPTH * MATMUL_TILE * LANE_VECTORS)

// Rows come first, then tokens.
FUNCTION uint place_of(uint depth, uint line) {
    return (depth * 2 * MATMUL_TILE + line) * LANE_VECTORS;
}

FUNCTION void stage(uint start) {
    const uint line  = thread / MATMUL_DEPTH;
    const uint depth = thread % MATMUL_DEPTH;

    lane loaded;
    if (line < MATMUL_TILE) {
        loaded = row_lane(group_y * MATMUL_TILE + line, start + depth);
    } else {
        loaded = token_lane(group_x * MATMUL_TILE + line - MATMUL_TILE, start + depth);
    }
    tile[place_of(depth, line)]     = loaded.first;
    tile[place_of(depth, line) + 1] = loaded.second;
    tile[place_of(depth, line) + 2] = rest_of(loaded);
}

FUNCTION lane staged(uint depth, uint line) {
    const uint at = place_of(depth, line);
    return lane_of(tile[at], tile[at + 1], tile[at + 2]);
}

FUNCTION void run() {
    float sums[SHARE][SHARE];
    UNROLL for (uint i = 0; i < SHARE * SHARE; ++i) {
        sums[i / SHARE][i % SHARE] = 0.0f;
    }
    for (uint start = 0; start < n_lanes; start += MATMUL_DEPTH) {
        stage(start);
        barrier();
        for (uint depth = 0; depth < MATMUL_DEPTH; ++depth) {
            lane rows[SHARE];
            UNROLL for (uint row = 0; row < SHARE; ++row) {
                rows[row] = staged(depth, row * SIDE + thread % SIDE);
            }
            UNROLL for (uint token = 0; token < SHARE; ++token) {
                const lane value = staged(depth, MATMUL_TILE + token * SIDE + thread / SIDE);
                UNROLL for (uint row = 0; row < SHARE; ++row) {
                    sums[token][row] = add_product(sums[token][row], rows[row], value);
                }
            }
        }
        barrier();
    }
    UNROLL for (uint i = 0; i < SHARE * SHARE; ++i) {
        const uint token = group_x * MATMUL_TILE + i / SHARE * SIDE + thread / SIDE;
        const uint row   = group_y * MATMUL_TILE + i % SHARE * SIDE + thread % SIDE;
        if (row < n_rows && token < n_tokens) {
            outputs[output_index(row, token)] = sums[i / SHARE][i % SHARE];
        }
    }
}
