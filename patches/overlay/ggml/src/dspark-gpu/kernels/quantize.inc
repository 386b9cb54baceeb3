// Rounds one token's inputs for the products that follow. FORMAT says how they come about: a norm or a SwiGLU is computed
// and written on the way, since a launch of its own would cost more than its arithmetic.

CONSTANT uint THREADS_EACH = 256;
CONSTANT uint TURNS        = QUANTIZE_LANES * LANE_VALUES / 4 / THREADS_EACH;
CONSTANT uint SIDE         = 16;  // the threads' sums are added as a square
CONSTANT bool IS_NORM      = FORMAT == SOURCE_NORM || FORMAT == SOURCE_WEIGHTED_NORM;

WORKGROUP(THREADS_EACH, float, QUANTIZE_LANES * STAGED_LANE)

#include "round.inc"

INPUT(0, vec4, values)
INPUT(2, vec4, operands)  // a norm's weights, or what a SwiGLU's gate multiplies
OUTPUT(3, vec4, outputs)

ARGUMENT(0, n_lanes)
ARGUMENT(1, epsilon)

FUNCTION uint n_fours() {
    return n_lanes * LANE_VALUES / 4;
}

FUNCTION float sum_of_side(uint first) {
    PRECISE float sum = 0.0f;
    UNROLL for (uint i = 0; i < SIDE; i += 4) {
        const vec4 four = LOAD_FOUR(first + i);
        sum += (four[0] + four[1]) + (four[2] + four[3]);
    }
    return sum;
}

FUNCTION float norm_factor() {
    PRECISE float squares = 0.0f;
    for (uint first = thread; first < n_fours(); first += TURNS * THREADS_EACH) {
        UNROLL for (uint turn = 0; turn < TURNS; ++turn) {
            const uint at   = first + turn * THREADS_EACH;
            const vec4 four = values[group_y * n_fours() + min(at, n_fours() - 1)];
            UNROLL for (uint i = 0; i < 4; ++i) {
                squares = at < n_fours() ? fma(four[i], four[i], squares) : squares;
            }
        }
    }
    tile[thread] = squares;
    barrier();
    if (thread < SIDE) {
        tile[THREADS_EACH + thread] = sum_of_side(thread * SIDE);
    }
    barrier();
    PRECISE float factor = 1.0f / sqrt(sum_of_side(THREADS_EACH) / float(4 * n_fours()) + uintBitsToFloat(epsilon));
    return factor;
}

FUNCTION vec4 computed(uint at, float factor) {
    vec4 four = values[group_y * n_fours() + at];
    vec4 other;
    if (FORMAT == SOURCE_WEIGHTED_NORM || FORMAT == SOURCE_SWIGLU) {
        other = operands[FORMAT == SOURCE_SWIGLU ? group_y * n_fours() + at : at];
    }
    UNROLL for (uint i = 0; i < 4; ++i) {
        PRECISE float value = four[i];
        if (FORMAT != SOURCE_GIVEN) {
            value = IS_NORM ? value * factor : value / (1.0f + exp(-value));
        }
        if (FORMAT == SOURCE_WEIGHTED_NORM || FORMAT == SOURCE_SWIGLU) {
            value *= other[i];
        }
        four[i] = value;
    }
    return four;
}

FUNCTION void round_part(uint first_lane, float factor) {
    const uint first = first_lane * LANE_VALUES / 4;

    vec4 own[TURNS];
    UNROLL for (uint turn = 0; turn < TURNS; ++turn) {
        own[turn] = computed(min(first + turn * THREADS_EACH + thread, n_fours() - 1), factor);
    }
    UNROLL for (uint turn = 0; turn < TURNS; ++turn) {
        const uint place = turn * THREADS_EACH + thread;
        STORE_FOUR(staged_at(4 * place), own[turn]);
        if (FORMAT != SOURCE_GIVEN && first + place < n_fours()) {
            outputs[group_y * n_fours() + first + place] = own[turn];
        }
    }
    barrier();
    if (thread < QUANTIZE_LANES && first_lane + thread < n_lanes) {
        round_own_lane(group_y, first_lane + thread, n_lanes);
    }
}

FUNCTION void run() {
    if (IS_NORM) {  // one workgroup takes the whole token, since the outputs may replace the values
        const float factor = norm_factor();
        for (uint first_lane = 0; first_lane < n_lanes; first_lane += QUANTIZE_LANES) {
            barrier();
            round_part(first_lane, factor);
        }
    } else {
        round_part(group_x * QUANTIZE_LANES, 1.0f);
    }
}
