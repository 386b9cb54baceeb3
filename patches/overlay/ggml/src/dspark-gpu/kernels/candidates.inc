// The tokens of one row that will get a Markov term. Each thread keeps the highest few of its share of the vocabulary,
// which needs no sort: the 100th of all is then missed about once in 1,500 times.

CONSTANT uint KEPT = CHAIN_CANDIDATES / CHAIN_THREADS;

WORKGROUP(CHAIN_THREADS, float, 1)

INPUT(0, float, logits)
OUTPUT(1, uint, candidates)

ARGUMENT(0, n_vocab)
ARGUMENT(1, n_rows)
ARGUMENT(2, n_seqs)

FUNCTION void run() {
    const uint start = (group_y * n_rows + group_x) * n_vocab;

    float highest[KEPT];
    uint  tokens[KEPT];
    UNROLL for (uint i = 0; i < KEPT; ++i) {
        highest[i] = LOWEST;
        tokens[i]  = 0;
    }
    for (uint first = thread; first < n_vocab; first += 8 * CHAIN_THREADS) {
        UNROLL for (uint ahead = 0; ahead < 8; ++ahead) {  // several loads in flight
            uint  token = first + ahead * CHAIN_THREADS;
            float logit = logits[start + min(token, n_vocab - 1)];
            logit       = token < n_vocab ? logit : LOWEST;
            UNROLL for (uint i = 0; i < KEPT; ++i) {
                const bool  wins       = logit > highest[i];
                const float held_logit = highest[i];
                const uint  held_token = tokens[i];

                highest[i] = wins ? logit : held_logit;
                tokens[i]  = wins ? token : held_token;
                logit      = wins ? held_logit : logit;
                token      = wins ? held_token : token;
            }
        }
    }
    UNROLL for (uint i = 0; i < KEPT; ++i) {
        candidates[(group_x * n_seqs + group_y) * CHAIN_CANDIDATES + i * CHAIN_THREADS + thread] = tokens[i];
    }
}
