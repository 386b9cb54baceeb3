// Dequantizes rows of weights: those that `ids` names, or all of them.
#include "weights.inc"

WORKGROUP(LANE_THREADS, float, 1)

INPUT(1, uint, ids)
OUTPUT(2, uvec4, outputs)

ARGUMENT(0, n_lanes)
ARGUMENT(1, n_rows)
ARGUMENT(2, n_outputs)
ARGUMENT(3, row_size)
ARGUMENT(4, first_row)  // rows outside the bound part are left to another launch
ARGUMENT(5, has_ids)

FUNCTION uvec4 widened(uint codes, lane source) {
    uvec4 result;
    UNROLL for (uint i = 0; i < 4; ++i) {
        result[i] = floatBitsToUint((float(int(codes << (24 - 8 * i)) >> 24) - source.offset) * source.scale);
    }
    return result;
}

FUNCTION void run() {
    const uint index = (group_y * MAX_GROUPS + group_x) * LANE_THREADS + thread;
    if (index >= n_outputs * n_lanes) {
        return;
    }
    const uint row = (has_ids != 0 ? ids[index / n_lanes] : index / n_lanes) - first_row;
    if (row >= n_rows) {
        return;
    }
    const lane source = weight_lane(row * row_size, index % n_lanes);
    UNROLL for (uint i = 0; i < 4; ++i) {
        outputs[index * 8 + i]     = widened(source.first[i], source);
        outputs[index * 8 + i + 4] = widened(source.second[i], source);
    }
}
