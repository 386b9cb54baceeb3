// One link of one sequence's Markov chain, as common/dspark/draft/markov-chain.cpp does it on the host. ggml-dspark-chain.h describes
// the buffers.
#include "noise.inc"

CONSTANT uint OWN     = CHAIN_CANDIDATES / CHAIN_THREADS;
CONSTANT uint WEIGHTS = CHAIN_THREADS;  // in the tile, after the room for reductions

WORKGROUP(CHAIN_THREADS, float, WEIGHTS + CHAIN_CANDIDATES)

INPUT(0, float, logits)
INPUT(1, uint, candidates)
INPUT(2, float, terms)
INPUT(3, uint, draws)
INPUT(4, float, hidden)
INPUT(5, float, state)
INPUT(6, float, confidence_weights)
INPUT(7, uint, earlier)
OUTPUT(8, uint, picks)

ARGUMENT(0, n_vocab)
ARGUMENT(1, n_rows)
ARGUMENT(2, n_seqs)
ARGUMENT(3, row)
ARGUMENT(4, width)
ARGUMENT(5, rank)
ARGUMENT(6, has_confidence)

FUNCTION float reduced(float own, bool is_sum) {
    barrier();
    tile[thread] = own;
    UNROLL for (uint step = CHAIN_THREADS / 2; step > 0; step /= 2) {
        barrier();
        if (thread < step) {
            tile[thread] = is_sum ? tile[thread] + tile[thread + step] : max(tile[thread], tile[thread + step]);
        }
    }
    barrier();
    return tile[0];
}

FUNCTION float highest_of(float scores[OWN]) {
    float top = LOWEST;
    UNROLL for (uint i = 0; i < OWN; ++i) {
        top = max(top, scores[i]);
    }
    return reduced(top, false);
}

FUNCTION uint batch_row() {
    return group_x * n_rows + row;
}

FUNCTION uint draw(uint field) {
    return draws[batch_row() * DRAW_FIELDS + field];
}

// The lowest weight that top-k, top-p and min-p leave, of the weights in the tile.
FUNCTION float weight_floor() {
    float own[OWN];
    float count_above[OWN];
    float mass_above[OWN];
    UNROLL for (uint i = 0; i < OWN; ++i) {
        own[i]         = tile[WEIGHTS + i * CHAIN_THREADS + thread];
        count_above[i] = 0.0f;
        mass_above[i]  = 0.0f;
    }
    for (uint other = 0; other < CHAIN_CANDIDATES; ++other) {
        const float weight = tile[WEIGHTS + other];
        UNROLL for (uint i = 0; i < OWN; ++i) {
            count_above[i] += weight > own[i] ? 1.0f : 0.0f;
            mass_above[i] += weight > own[i] ? weight : 0.0f;
        }
    }
    const float top_k = int(draw(DRAW_TOP_K)) > 0 ? float(draw(DRAW_TOP_K)) : float(CHAIN_CANDIDATES);
    const float top_p = uintBitsToFloat(draw(DRAW_TOP_P));

    float mass = 0.0f;
    UNROLL for (uint i = 0; i < OWN; ++i) {
        mass += count_above[i] < top_k ? own[i] : 0.0f;
    }
    mass = reduced(mass, true);

    float lowest = 1.0f;
    UNROLL for (uint i = 0; i < OWN; ++i) {
        const bool is_kept = count_above[i] < top_k && (top_p >= 1.0f || mass_above[i] < top_p * mass);
        lowest             = is_kept ? min(lowest, own[i]) : lowest;
    }
    return max(-reduced(-lowest, false), min(uintBitsToFloat(draw(DRAW_MIN_P)), 1.0f));
}

FUNCTION float confidence() {
    float sum = 0.0f;
    for (uint i = thread; has_confidence != 0 && i < width + rank; i += CHAIN_THREADS) {
        sum = fma(confidence_weights[i], i < width ? hidden[batch_row() * width + i] : state[group_x * rank + i - width], sum);
    }
    return reduced(sum, true);
}

FUNCTION void write(float token, float margin, float logit) {
    const uint start = (1 + group_x * n_rows) * width;
    if (thread < row * PICK_FIELDS) {
        const uint at = start + thread / PICK_FIELDS * width + thread % PICK_FIELDS;
        picks[at]     = earlier[at];
    }
    if (thread == 0) {
        picks[group_x]                               = uint(max(token, 0.0f));
        picks[start + row * width + PICK_TOKEN]      = floatBitsToUint(token);
        picks[start + row * width + PICK_MARGIN]     = floatBitsToUint(margin);
        picks[start + row * width + PICK_CONFIDENCE] = floatBitsToUint(logit);
    }
}

FUNCTION void run() {
    uint  tokens[OWN];
    float scores[OWN];
    UNROLL for (uint i = 0; i < OWN; ++i) {
        const uint place = i * CHAIN_THREADS + thread;
        tokens[i]        = candidates[(row * n_seqs + group_x) * CHAIN_CANDIDATES + place];

        const float score = logits[batch_row() * n_vocab + tokens[i]] + terms[group_x * CHAIN_CANDIDATES + place];
        scores[i]         = place < n_vocab && abs(score) < -LOWEST ? score : LOWEST;
    }

    const float temperature = uintBitsToFloat(draw(DRAW_TEMPERATURE));
    if (temperature > 0.0f) {
        const float top = highest_of(scores);
        UNROLL for (uint i = 0; i < OWN; ++i) {
            tile[WEIGHTS + i * CHAIN_THREADS + thread] = exp(max(scores[i] - top, -80.0f));
        }
        barrier();
        const float least = weight_floor();
        const wide  key   = wide_of(draw(DRAW_KEY_HIGH), draw(DRAW_KEY_LOW));
        UNROLL for (uint i = 0; i < OWN; ++i) {
            const bool is_kept = scores[i] > LOWEST && tile[WEIGHTS + i * CHAIN_THREADS + thread] >= least;
            scores[i]          = is_kept ? (scores[i] - top) / temperature - log(exponential(key, tokens[i])) : LOWEST;
        }
    }

    const float best   = highest_of(scores);
    float       winner = -1.0f;
    UNROLL for (uint i = 0; i < OWN; ++i) {
        winner = scores[i] == best && best > LOWEST ? float(tokens[i]) : winner;
    }
    winner = reduced(winner, false);

    float others = 0.0f;
    UNROLL for (uint i = 0; i < OWN; ++i) {
        others += float(tokens[i]) != winner && scores[i] > best - 12.0f ? exp(scores[i] - best) : 0.0f;
    }
    const float margin = -log(reduced(others, true) + 1e-9f);
    write(winner, margin, confidence());
}
