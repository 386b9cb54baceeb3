// Joins the spans of one head and token, in order, and rounds the result for the product that follows.
#include "partial.inc"

CONSTANT uint AHEAD = 16;  // spans whose loads are in flight together

WORKGROUP(SPAN_KEYS, float, SPAN_KEYS / LANE_VALUES * STAGED_LANE)

#include "round.inc"

INPUT(0, float, partials)
OUTPUT(2, float, outputs)

FUNCTION float highest_score() {
    float top = LOWEST;
    for (uint span = thread; span < n_spans; span += SPAN_KEYS) {
        top = max(top, partials[partial_start(group_x, group_y, span) + PARTIAL_TOP]);
    }
    tile[thread] = top;
    barrier();
    for (uint first = 0; first < min(n_spans, SPAN_KEYS); first += 4) {
        const vec4 four = LOAD_FOUR(first);
        top             = max(top, max(max(four[0], four[1]), max(four[2], four[3])));
    }
    barrier();
    return top;
}

FUNCTION float joined(uint place, float top) {
    PRECISE float total = 0.0f;
    PRECISE float sum   = 0.0f;
    for (uint first = 0; first < n_spans; first += AHEAD) {
        float tops[AHEAD], totals[AHEAD], parts[AHEAD];
        UNROLL for (uint i = 0; i < AHEAD; ++i) {
            const uint start = partial_start(group_x, group_y, min(first + i, n_spans - 1));
            tops[i]          = partials[start + PARTIAL_TOP];
            totals[i]        = partials[start + PARTIAL_TOTAL];
            parts[i]         = partials[start + PARTIAL_VALUES + place];
        }
        UNROLL for (uint i = 0; i < AHEAD; ++i) {
            const bool  is_seen = first + i < n_spans && tops[i] > LOWEST;
            const float factor  = exp(tops[i] - top);
            total               = is_seen ? fma(factor, totals[i], total) : total;
            sum                 = is_seen ? fma(factor, parts[i], sum) : sum;
        }
    }
    return total > 0.0f ? sum / total : 0.0f;
}

FUNCTION void run() {
    const float result = joined(min(thread, head_size - 1), highest_score());
    if (thread < head_size) {
        outputs[(group_x * n_heads + group_y) * head_size + thread] = result;
    }
    tile[staged_at(thread)] = result;
    barrier();

    const uint head_lanes = head_size / LANE_VALUES;
    if (head_size % LANE_VALUES == 0 && thread < head_lanes) {
        round_own_lane(group_x, group_y * head_lanes + thread, n_heads * head_lanes);
    }
}
