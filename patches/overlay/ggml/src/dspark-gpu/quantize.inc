// Rounds a product's inputs to 8 bits. A token's lanes are stored as LANE_VECTORS planes, which neighbours read together.
#include "lane.inc"

WORKGROUP(LANE_THREADS, float, 1)

INPUT(0, uvec4, values)
OUTPUT(1, uvec4, rounded)

ARGUMENT(0, n_lanes)

FUNCTION uint packed_codes(uvec4 four, float factor) {
    uint codes = 0;
    UNROLL for (uint i = 0; i < 4; ++i) {
        codes |= (uint(int(roundEven(uintBitsToFloat(four[i]) * factor))) & 0xffu) << 8 * i;
    }
    return codes;
}

FUNCTION void run() {
    const uint index = group_x * LANE_THREADS + thread;
    if (index >= n_lanes) {
        return;
    }
    uvec4 own[8];
    float top = 0.0f;
    UNROLL for (uint i = 0; i < 8; ++i) {
        own[i] = values[(group_y * n_lanes + index) * 8 + i];
        UNROLL for (uint j = 0; j < 4; ++j) {
            top = max(top, abs(uintBitsToFloat(own[i][j])));
        }
    }
    const float factor = top > 1e-30f ? 127.0f / top : 0.0f;

    lane    result;
    DOT_SUM sum = DOT_SUM(0);
    UNROLL for (uint i = 0; i < 4; ++i) {
        result.first[i]  = packed_codes(own[i], factor);
        result.second[i] = packed_codes(own[i + 4], factor);
        sum              = dot4(result.first[i], 0x01010101u, dot4(result.second[i], 0x01010101u, sum));
    }
    result.scale  = top / 127.0f;
    result.offset = float(sum);

    const uint at             = group_y * n_lanes * LANE_VECTORS + index;
    rounded[at]               = result.first;
    rounded[at + n_lanes]     = result.second;
    rounded[at + 2 * n_lanes] = rest_of(result);
}
