// Joins the spans of one head and token, in order.
#include "partial.inc"

WORKGROUP(SPAN_KEYS, float, 1)

INPUT(0, float, partials)
OUTPUT(1, float, outputs)

FUNCTION void run() {
    if (thread >= head_size) {
        return;
    }
    float top = LOWEST;
    for (uint span = 0; span < n_spans; ++span) {
        top = max(top, partials[partial_start(group_x, group_y, span) + PARTIAL_TOP]);
    }
    PRECISE float total = 0.0f;
    PRECISE float sum   = 0.0f;
    for (uint span = 0; span < n_spans; ++span) {
        const uint start = partial_start(group_x, group_y, span);
        if (partials[start + PARTIAL_TOP] > LOWEST) {
            const float factor = exp(partials[start + PARTIAL_TOP] - top);
            total              = fma(factor, partials[start + PARTIAL_TOTAL], total);
            sum                = fma(factor, partials[start + PARTIAL_VALUES + thread], sum);
        }
    }
    outputs[(group_x * n_heads + group_y) * head_size + thread] = total > 0.0f ? sum / total : 0.0f;
}
