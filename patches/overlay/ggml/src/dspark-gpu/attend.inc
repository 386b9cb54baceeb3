// One token's attention over one span of an F16 cache, for the COUNT heads that share it.
//
// Spans have a fixed size and are merged in order. A token's result therefore depends neither on the tokens beside it
// nor on the masked cells after it, as it does in stock kernels, which size their splits by the batch.
#include "partial.inc"

CONSTANT uint PARTS  = SPAN_KEYS / MAX_COUNT;  // threads that look for one head's highest score
CONSTANT uint SCORES = COUNT * SPAN_KEYS;      // in the tile, after the queries
CONSTANT uint TOPS   = 2 * COUNT * SPAN_KEYS;

WORKGROUP(SPAN_KEYS, float, TOPS + COUNT * PARTS)

INPUT(0, float, queries)
INPUT(1, uvec4, keys)
INPUT(2, uint16_t, values)
INPUT(3, uint16_t, mask)
OUTPUT(4, float, partials)

// Strides count the elements of their buffer.
ARGUMENT(3, n_keys)
ARGUMENT(4, n_tokens)  // of one stream
ARGUMENT(5, scale)
ARGUMENT(6, query_token_stride)
ARGUMENT(7, query_head_stride)
ARGUMENT(8, query_stream_stride)
ARGUMENT(9, cell_stride)  // in 16-bit words, the same for keys and values
ARGUMENT(10, cell_head_stride)
ARGUMENT(11, cell_stream_stride)
ARGUMENT(12, mask_stride)
ARGUMENT(13, mask_stream_stride)

CONSTANT uint MASKED = 0xfc00u;

FUNCTION uint cell_start(uint key) {
    return group_x / n_tokens * cell_stream_stride + group_y * cell_head_stride + key * cell_stride;
}

FUNCTION void score(uint key, uint bias) {
    float sums[COUNT];
    UNROLL for (uint head = 0; head < COUNT; ++head) {
        sums[head] = 0.0f;
    }
    for (uint start = 0; bias != MASKED && start < head_size; start += 8) {
        const uvec4 eight = keys[(cell_start(key) + start) / 8];
        UNROLL for (uint i = 0; i < 8; ++i) {
            const float part = low_half(eight[i / 2] >> i % 2 * 16);
            UNROLL for (uint head = 0; head < COUNT; ++head) {
                sums[head] = fma(part, tile[head * SPAN_KEYS + start + i], sums[head]);
            }
        }
    }
    UNROLL for (uint head = 0; head < COUNT; ++head) {
        tile[SCORES + thread * COUNT + head] = bias == MASKED ? LOWEST : sums[head] + low_half(bias);
    }
}

FUNCTION float top_of(uint head) {
    float top = LOWEST;
    UNROLL for (uint part = 0; part < PARTS; ++part) {
        top = max(top, tile[TOPS + head * PARTS + part]);
    }
    return top;
}

// Turns scores into weights, relative to each head's highest.
FUNCTION void weigh(uint bias) {
    if (thread < COUNT * PARTS) {
        float top = LOWEST;
        UNROLL for (uint key = 0; key < SPAN_KEYS; key += PARTS) {
            top = max(top, tile[SCORES + (key + thread % PARTS) * COUNT + thread / PARTS]);
        }
        tile[TOPS + thread] = top;
    }
    barrier();
    UNROLL for (uint head = 0; head < COUNT; ++head) {
        const uint at = SCORES + thread * COUNT + head;
        tile[at]      = bias == MASKED ? 0.0f : exp(tile[at] - top_of(head));
    }
}

FUNCTION void add_values(uint first_key) {
    float sums[COUNT];
    UNROLL for (uint head = 0; head < COUNT; ++head) {
        sums[head] = 0.0f;
    }
    for (uint start = 0; start < SPAN_KEYS; start += 8) {
        UNROLL for (uint i = 0; i < 8; ++i) {
            const float value = low_half(uint(values[cell_start(min(first_key + start + i, n_keys - 1)) + thread]));
            UNROLL for (uint head = 0; head < COUNT; ++head) {
                sums[head] = fma(value, tile[SCORES + (start + i) * COUNT + head], sums[head]);
            }
        }
    }
    UNROLL for (uint head = 0; head < COUNT; ++head) {
        partials[partial_start(group_x, group_y * COUNT + head, group_z) + PARTIAL_VALUES + thread] = sums[head];
    }
}

FUNCTION void run() {
    const uint stream = group_x / n_tokens;
    const uint token  = group_x % n_tokens;
    const uint key    = group_z * SPAN_KEYS + thread;
    const uint bias   = key < n_keys ? uint(mask[stream * mask_stream_stride + token * mask_stride + key]) : MASKED;

    if (thread < head_size) {
        const uint start = stream * query_stream_stride + token * query_token_stride + thread;
        UNROLL for (uint head = 0; head < COUNT; ++head) {
            tile[head * SPAN_KEYS + thread] = queries[start + (group_y * COUNT + head) * query_head_stride] * uintBitsToFloat(scale);
        }
    }
    barrier();
    score(key, bias);
    barrier();
    weigh(bias);
    barrier();

    if (thread < head_size && top_of(0u) > LOWEST) {
        add_values(group_z * SPAN_KEYS);
    }
    if (thread < COUNT) {
        float total = 0.0f;
        for (uint other = 0; other < SPAN_KEYS; ++other) {
            total += tile[SCORES + other * COUNT + thread];
        }
        const uint start                = partial_start(group_x, group_y * COUNT + thread, group_z);
        partials[start + PARTIAL_TOP]   = top_of(thread);
        partials[start + PARTIAL_TOTAL] = total;
    }
}
