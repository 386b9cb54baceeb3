// What the two product kernels take. Rows and tokens past the end read the last one, and are not written.
#include "weights.inc"

INPUT(1, uvec4, rounded)
OUTPUT(2, float, outputs)

ARGUMENT(0, n_lanes)
ARGUMENT(1, n_rows)
ARGUMENT(2, n_tokens)
ARGUMENT(3, row_size)
ARGUMENT(4, first_row)  // of the outputs: a matrix may be too large to bind at once
ARGUMENT(5, output_width)

FUNCTION lane row_lane(uint row, uint index) {
    return weight_lane(min(row, n_rows - 1) * row_size, index);
}

FUNCTION lane token_lane(uint token, uint index) {
    const uint at = min(token, n_tokens - 1) * n_lanes * LANE_VECTORS + index;
    return lane_of(rounded[at], rounded[at + n_lanes], rounded[at + 2 * n_lanes]);
}

FUNCTION uint output_index(uint row, uint token) {
    return token * output_width + first_row + row;
}
