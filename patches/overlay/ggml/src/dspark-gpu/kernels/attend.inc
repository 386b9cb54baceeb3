// Attention over one span of a cache of the type FORMAT, for all the queries that share a KV head. A query is one head of
// one token. The workgroup brings each key and value into shared memory once, a slice at a time, and each of its teams
// multiplies them with COUNT queries.
//
// Spans have a fixed size and are merged in order, and every sum in a span has one order. A token's result therefore
// depends neither on the tokens beside it nor on the masked cells after it, as it does in stock kernels, which size their
// splits by the batch.
#include "partial.inc"

CONSTANT uint TEAM    = 32;                // threads that share queries, and the terms of a sum in one slice
CONSTANT uint OWN     = SPAN_KEYS / TEAM;  // keys that a thread scores, and then values of a head that it sums
CONSTANT uint QUERIES = ATTEND_TEAMS * COUNT;
CONSTANT uint TURNS   = SPAN_KEYS / ATTEND_TEAMS / 8;  // loads of eight values that a thread makes for a slice
CONSTANT uint STRIDE  = TEAM + 4;          // spreads a column over the memory banks, and keeps rows aligned

// The tile starts with a slice of the keys or the values.
CONSTANT uint FACTORS = SPAN_KEYS * STRIDE;  // for each query, a slice of itself or of its weights
CONSTANT uint TOPS    = FACTORS + QUERIES * STRIDE;
CONSTANT uint IS_SEEN = TOPS + QUERIES;

WORKGROUP(ATTEND_TEAMS * TEAM, float, IS_SEEN + 1)

INPUT(0, float, queries)
INPUT(1, uvec4, keys)
INPUT(2, uvec4, values)
INPUT(1, uint16_t, key_words)  // Q8_0 blocks are aligned to no more than that
INPUT(2, uint16_t, value_words)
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
ARGUMENT(14, n_sharing)  // heads for each KV head
ARGUMENT(15, n_groups)   // workgroups for each stream

CONSTANT uint MASKED = 0xfc00u;

FUNCTION uint stream() {
    return group_x / n_groups;
}

// `query` counts within the workgroup. The last ones may lie past the last token.
FUNCTION uint token_of(uint query) {
    return (group_x % n_groups * QUERIES + query) / n_sharing;
}

FUNCTION uint head_of(uint query) {
    return group_y * n_sharing + (group_x % n_groups * QUERIES + query) % n_sharing;
}

FUNCTION uint own_query(uint row) {
    return thread / TEAM * COUNT + row;
}

// With the row added last, all rows share the register for their address. RDNA 3 spills otherwise.
FUNCTION uint factor_at(uint row, uint term) {
    return (FACTORS + own_query(0u) * STRIDE + term) + row * STRIDE;
}

FUNCTION uint own_factor(uint row) {
    return factor_at(row, thread % TEAM);
}

FUNCTION uint result_start(uint query) {
    return partial_start(stream() * n_tokens + token_of(query), head_of(query), group_z);
}

FUNCTION uint cache_word(bool is_value, uint start, uint constant) {
    return is_value ? uint(ELEMENT(value_words, start, constant)) : uint(ELEMENT(key_words, start, constant));
}

// Eight values of a cell, from `place` on: as F16, or as two words of codes and their step.
FUNCTION uvec4 fetch_eight(bool is_value, uint key, uint place) {
    const uint cell = stream() * cell_stream_stride + group_y * cell_head_stride +
                      min(group_z * SPAN_KEYS + key, n_keys - 1) * cell_stride;
    if (FORMAT == FORMAT_Q8_0) {
        const uint block = cell + place / LANE_VALUES * Q8_0_WORDS;
        const uint codes = block + place % LANE_VALUES / 2;
        return uvec4(cache_word(is_value, codes, 1u) | cache_word(is_value, codes, 2u) << 16,
                     cache_word(is_value, codes, 3u) | cache_word(is_value, codes, 4u) << 16,
                     cache_word(is_value, block, 0u), 0u);
    }
    return is_value ? values[(cell + place) / 8] : keys[(cell + place) / 8];
}

FUNCTION uint slice_index(uint turn) {
    return (turn * ATTEND_TEAMS * TEAM + thread) * 8;
}

// The thread's share of a slice, which is on its way while the slice before it is used. A slice has TEAM values of every
// key, or every value of TEAM cells. Neighbouring threads read neighbouring bytes. Past the head's end, they read its last
// eight values again.
FUNCTION void fetch(INOUT uvec4 fetched[TURNS], bool is_value, uint first) {
    const uint width = is_value ? SPAN_KEYS : TEAM;
    UNROLL for (uint turn = 0; turn < TURNS; ++turn) {
        const uint key   = (is_value ? first : 0u) + slice_index(turn) / width;
        const uint place = (is_value ? 0u : first) + slice_index(turn) % width;
        fetched[turn]    = fetch_eight(is_value, key, min(place, head_size - 8));
    }
}

FUNCTION void stage(INOUT uvec4 fetched[TURNS], bool is_value) {
    UNROLL for (uint turn = 0; turn < TURNS; ++turn) {
        const uvec4 eight = fetched[turn];
        const uint  at    = is_value ? slice_index(turn) : slice_index(turn) / TEAM * STRIDE + slice_index(turn) % TEAM;

        vec4 fours[2];
        UNROLL for (uint i = 0; i < 8; ++i) {
            fours[i / 4][i % 4] = FORMAT == FORMAT_Q8_0 ?
                                      low_half(eight[2]) * float(int(eight[i / 4] << (24 - i % 4 * 8)) >> 24) :
                                      low_half(eight[i / 2] >> i % 2 * 16);
        }
        STORE_FOUR(at, fours[0]);
        STORE_FOUR(at + 4, fours[1]);
    }
}

FUNCTION void fetch_queries(INOUT float parts[COUNT], uint first) {
    UNROLL for (uint row = 0; row < COUNT; ++row) {
        const uint start = stream() * query_stream_stride + head_of(own_query(row)) * query_head_stride +
                           min(token_of(own_query(row)), n_tokens - 1) * query_token_stride;
        parts[row]       = queries[start + min(first + thread % TEAM, head_size - 1)];
    }
}

// Adds a slice's terms to the thread's sums, four at a time. A row of the slice is one key's, and so holds terms of one
// score, or one term of each of the thread's values.
FUNCTION void add_slice(INOUT float sums[COUNT][OWN], bool is_value) {
    if (token_of(own_query(0u)) >= n_tokens) {
        return;
    }
    ROLLED for (uint four = 0; four < TEAM / 4; ++four) {
        vec4 cells[OWN];
        UNROLL for (uint i = 0; i < OWN; ++i) {
            const uint at = is_value ? (four * 4 + i) * SPAN_KEYS + thread % TEAM * OWN :
                                       (i * TEAM + thread % TEAM) * STRIDE + four * 4;
            cells[i]      = LOAD_FOUR(at);
        }
        UNROLL for (uint row = 0; row < COUNT; ++row) {
            const vec4 factors = LOAD_FOUR(factor_at(row, four * 4));
            UNROLL for (uint term = 0; term < 4; ++term) {
                UNROLL for (uint i = 0; i < OWN; ++i) {
                    PRECISE float sum = fma(is_value ? cells[term][i] : cells[i][term], factors[term], sums[row][i]);
                    sums[row][i]      = sum;
                }
            }
        }
    }
}

// Starts each score at its bias, and returns the highest. A masked one starts at LOWEST, which no term is able to move.
FUNCTION float read_mask(INOUT float scores[COUNT][OWN]) {
    float top = LOWEST;
    UNROLL for (uint row = 0; row < COUNT; ++row) {
        const uint start = stream() * mask_stream_stride + min(token_of(own_query(row)), n_tokens - 1) * mask_stride;
        UNROLL for (uint i = 0; i < OWN; ++i) {
            const uint key  = group_z * SPAN_KEYS + i * TEAM + thread % TEAM;
            const uint bias = uint(mask[start + min(key, n_keys - 1)]);
            scores[row][i]  = bias == MASKED || key >= n_keys ? LOWEST : low_half(bias);
            top             = max(top, scores[row][i]);
        }
    }
    return top;
}

// The same for the whole workgroup.
FUNCTION bool is_any(bool is_true) {
    if (thread == 0) {
        tile[IS_SEEN] = 0.0f;
    }
    barrier();
    if (is_true) {
        tile[IS_SEEN] = 1.0f;
    }
    barrier();
    return tile[IS_SEEN] != 0.0f;
}

// Ends with the first slice of the values fetched.
FUNCTION void score(INOUT float scores[COUNT][OWN], INOUT uvec4 fetched[TURNS], INOUT float parts[COUNT]) {
    for (uint first = 0; first < head_size; first += TEAM) {
        stage(fetched, false);
        UNROLL for (uint row = 0; row < COUNT; ++row) {
            tile[own_factor(row)] = first + thread % TEAM < head_size ? parts[row] * uintBitsToFloat(scale) : 0.0f;
        }
        barrier();
        if (first + TEAM < head_size) {
            fetch(fetched, false, first + TEAM);
            fetch_queries(parts, first + TEAM);
        } else {
            fetch(fetched, true, 0u);
        }
        add_slice(scores, false);
        barrier();
    }
}

// Turns scores into weights, relative to each query's highest.
FUNCTION void weigh(INOUT float scores[COUNT][OWN]) {
    UNROLL for (uint row = 0; row < COUNT; ++row) {
        float top = LOWEST;
        UNROLL for (uint i = 0; i < OWN; ++i) {
            top = max(top, scores[row][i]);
        }
        tile[own_factor(row)] = top;
    }
    barrier();
    if (thread < QUERIES) {
        float top = LOWEST;
        UNROLL for (uint first = 0; first < TEAM; first += 4) {
            const vec4 four = LOAD_FOUR(FACTORS + thread * STRIDE + first);
            top             = max(top, max(max(four[0], four[1]), max(four[2], four[3])));
        }
        tile[TOPS + thread] = top;
    }
    barrier();
    UNROLL for (uint row = 0; row < COUNT; ++row) {
        UNROLL for (uint i = 0; i < OWN; ++i) {
            PRECISE float gap    = scores[row][i] - tile[TOPS + own_query(row)];
            const float   weight = exp(gap);
            scores[row][i]       = scores[row][i] > LOWEST ? weight : 0.0f;
        }
    }
}

FUNCTION void write_summary(float top, float total) {
    if (thread < QUERIES && token_of(thread) < n_tokens) {
        partials[result_start(thread) + PARTIAL_TOP]   = top;
        partials[result_start(thread) + PARTIAL_TOTAL] = total;
    }
}

FUNCTION void add_values(INOUT float weights[COUNT][OWN], INOUT uvec4 fetched[TURNS]) {
    float sums[COUNT][OWN];
    UNROLL for (uint i = 0; i < COUNT * OWN; ++i) {
        sums[i / OWN][i % OWN] = 0.0f;
    }
    PRECISE float total = 0.0f;
    UNROLL for (uint slice = 0; slice < OWN; ++slice) {
        stage(fetched, true);
        UNROLL for (uint row = 0; row < COUNT; ++row) {
            tile[own_factor(row)] = weights[row][slice];
        }
        barrier();
        if (slice + 1 < OWN) {
            fetch(fetched, true, (slice + 1) * TEAM);
        }
        add_slice(sums, true);
        if (thread < QUERIES) {
            UNROLL for (uint first = 0; first < TEAM; first += 4) {
                const vec4 four = LOAD_FOUR(FACTORS + thread * STRIDE + first);
                total += (four[0] + four[1]) + (four[2] + four[3]);
            }
        }
        barrier();
    }
    write_summary(tile[TOPS + min(thread, QUERIES - 1)], total);
    UNROLL for (uint row = 0; row < COUNT; ++row) {
        if (token_of(own_query(row)) < n_tokens && thread % TEAM * OWN < head_size) {
            UNROLL for (uint i = 0; i < OWN; ++i) {
                ELEMENT(partials, result_start(own_query(row)) + thread % TEAM * OWN, PARTIAL_VALUES + i) = sums[row][i];
            }
        }
    }
}

FUNCTION void run() {
    uvec4 fetched[TURNS];
    float parts[COUNT], scores[COUNT][OWN];
    fetch(fetched, false, 0u);
    fetch_queries(parts, 0u);
    if (is_any(read_mask(scores) > LOWEST)) {
        score(scores, fetched, parts);
        weigh(scores);
        add_values(scores, fetched);
    } else {  // padding, or another request's cells
        write_summary(LOWEST, 0.0f);
    }
}
