#include "ggml-dspark-chain.h"

#include "dspark-gpu/shapes.h"
#include "ggml-impl.h"

#include <array>
#include <vector>

using namespace dspark_gpu;

static_assert(sizeof(ggml_custom_op_params) <= GGML_DSPARK_LINK_PARAMETER * sizeof(int32_t));
static_assert(GGML_DSPARK_LINK_PARAMETER * sizeof(int32_t) + sizeof(ggml_dspark_link) <= GGML_MAX_OP_PARAMS);

static void refuse_on_cpu(ggml_tensor *, int, int, void *) {
    GGML_ABORT("the CPU's Markov chain is common/dspark/draft/markov-chain.cpp");
}

static ggml_tensor * new_link(ggml_context *             ctx,
                              ggml_dspark_link           link,
                              ggml_type                  type,
                              std::array<int64_t, 2>     shape,
                              std::vector<ggml_tensor *> sources) {
    ggml_tensor * node =
        ggml_custom_4d(ctx, type, shape[0], shape[1], 1, 1, sources.data(), sources.size(), refuse_on_cpu, 1, nullptr);
    std::memcpy(node->op_params + GGML_DSPARK_LINK_PARAMETER, &link, sizeof(link));
    return node;
}

// Ordered by row, so that one link's candidates lie together.
ggml_tensor * ggml_dspark_candidates(ggml_context * ctx, ggml_tensor * logits, uint32_t n_rows) {
    return new_link(ctx, { GGML_DSPARK_CANDIDATES, n_rows, 0, 0, 0 }, GGML_TYPE_I32,
                    { CHAIN_CANDIDATES * logits->ne[1], 1 }, { logits });
}

ggml_tensor * ggml_dspark_chain(ggml_context * ctx, const ggml_dspark_chain_inputs * inputs) {
    const auto [logits, hidden, markov_in, markov_out, stored_confidence, anchors, draws] = *inputs;

    const int64_t  n_embd = hidden->ne[0], n_tokens = hidden->ne[1], n_seqs = anchors->ne[0];
    const uint32_t n_rows = n_tokens / n_seqs, rank = markov_in->ne[0];
    GGML_ASSERT(n_rows * n_seqs == n_tokens && n_seqs <= n_embd && n_rows * PICK_FIELDS <= CHAIN_THREADS);

    // `hidden` stands in for sources that a link does not read
    ggml_tensor * confidence = stored_confidence ? stored_confidence : hidden;
    if (confidence->type != GGML_TYPE_F32) {
        confidence = ggml_cast(ctx, confidence, GGML_TYPE_F32);
    }
    ggml_tensor * candidates = ggml_dspark_candidates(ctx, logits, n_rows);
    ggml_tensor * gathered   = ggml_get_rows(ctx, markov_out, candidates);
    const size_t  seq_bytes  = CHAIN_CANDIDATES * gathered->nb[1];

    ggml_tensor * previous = anchors;
    ggml_tensor * picks    = hidden;
    for (uint32_t row = 0; row < n_rows; ++row) {
        ggml_tensor * state = ggml_reshape_3d(ctx, ggml_get_rows(ctx, markov_in, previous), rank, 1, n_seqs);
        ggml_tensor * own   = ggml_view_3d(ctx, gathered, rank, CHAIN_CANDIDATES, n_seqs, gathered->nb[1], seq_bytes,
                                           row * n_seqs * seq_bytes);
        ggml_tensor * terms = ggml_mul_mat(ctx, own, state);

        picks =
            new_link(ctx, { GGML_DSPARK_PICK, n_rows, row, rank, stored_confidence != nullptr }, GGML_TYPE_F32,
                     { n_embd, 1 + n_tokens }, { logits, candidates, terms, draws, hidden, state, confidence, picks });

        previous       = ggml_view_1d(ctx, picks, n_seqs, 0);
        previous->type = GGML_TYPE_I32;
    }
    return ggml_view_2d(ctx, picks, n_embd, n_tokens, picks->nb[1], picks->nb[1]);
}
