// Rounds a product's inputs to 8 bits, from floats that a kernel has put in its tile. A token's lanes are stored as
// LANE_VECTORS planes, which neighbours read together.
#include "lane.inc"

OUTPUT(1, uvec4, rounded)

FUNCTION uint staged_at(uint place) {
    return place / LANE_VALUES * STAGED_LANE + place % LANE_VALUES;
}

FUNCTION uint packed_codes(vec4 four, float factor) {
    uint codes = 0;
    UNROLL for (uint i = 0; i < 4; ++i) {
        codes |= (uint(int(roundEven(four[i] * factor))) & 0xffu) << 8 * i;
    }
    return codes;
}

// The tile's lane with this thread's number becomes lane `index` of the token's `width`.
FUNCTION void round_own_lane(uint token, uint index, uint width) {
    vec4  own[8];
    float top = 0.0f;
    UNROLL for (uint i = 0; i < 8; ++i) {
        own[i] = LOAD_FOUR(thread * STAGED_LANE + 4 * i);
        top    = max(top, max(max(abs(own[i][0]), abs(own[i][1])), max(abs(own[i][2]), abs(own[i][3]))));
    }
    PRECISE float factor = top > 1e-30f ? 127.0f / top : 0.0f;
    PRECISE float scale  = top / 127.0f;

    lane    result;
    DOT_SUM sum = DOT_SUM(0);
    UNROLL for (uint i = 0; i < 4; ++i) {
        result.first[i]  = packed_codes(own[i], factor);
        result.second[i] = packed_codes(own[i + 4], factor);
        sum              = dot4(result.first[i], 0x01010101u, dot4(result.second[i], 0x01010101u, sum));
    }
    result.scale  = scale;
    result.offset = float(sum);

    const uint at           = token * width * LANE_VECTORS + index;
    rounded[at]             = result.first;
    rounded[at + width]     = result.second;
    rounded[at + 2 * width] = rest_of(result);
}
