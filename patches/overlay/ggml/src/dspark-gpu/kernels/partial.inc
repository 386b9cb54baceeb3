// What one span gives one head: its highest score, the total of its weights, and the weighted values.

ARGUMENT(0, head_size)
ARGUMENT(1, n_heads)
ARGUMENT(2, n_spans)

CONSTANT uint PARTIAL_TOP   = 0;  // LOWEST if every key is masked, and then the values may not be written
CONSTANT uint PARTIAL_TOTAL = 1;

FUNCTION uint partial_start(uint token, uint head, uint span) {
    return ((token * n_heads + head) * n_spans + span) * (PARTIAL_VALUES + head_size);
}
