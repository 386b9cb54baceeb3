// A draft's Markov chain and confidence head as a graph, for the backends that have our GPU kernels.
#pragma once

#include "ggml.h"

#include <cstring>

// Tokens are ordered by sequence, with n_rows for each.
struct ggml_dspark_chain_inputs {
    ggml_tensor * logits;      // F32 [n_vocab, n_tokens]
    ggml_tensor * hidden;      // F32 [n_embd, n_tokens]
    ggml_tensor * markov_in;   // [rank, n_vocab]
    ggml_tensor * markov_out;  // [rank, n_vocab]
    ggml_tensor * confidence;  // [n_embd + rank], or null
    ggml_tensor * anchors;     // I32 [n_seqs]: the token before each sequence's first row
    ggml_tensor * draws;       // I32 [DRAW_FIELDS, n_tokens], see dspark-gpu/shapes.inc
};

extern "C" {
// F32 [n_embd, n_tokens], of which each row starts with its PICK_FIELDS. That is the shape in which llama.cpp hands a
// draft's hidden states to the host.
GGML_API ggml_tensor * ggml_dspark_chain(ggml_context * ctx, const ggml_dspark_chain_inputs * inputs);

// The chain's first node, by which a device can be asked whether it runs the rest.
GGML_API ggml_tensor * ggml_dspark_candidates(ggml_context * ctx, ggml_tensor * logits, uint32_t n_rows);
}

// Its two kinds of node are custom operations, marked after ggml's own parameters. A pick's result has one more row in
// front, which starts with each sequence's latest token as an I32; it repeats what the picks before it wrote.
enum : uint32_t { GGML_DSPARK_CANDIDATES = 0xd5a4c0u, GGML_DSPARK_PICK };

struct ggml_dspark_link {
    uint32_t kind, n_rows, row, rank, has_confidence;
};

constexpr int GGML_DSPARK_LINK_PARAMETER = 8;

inline ggml_dspark_link ggml_dspark_link_of(const ggml_tensor * node) {
    ggml_dspark_link link;
    std::memcpy(&link, node->op_params + GGML_DSPARK_LINK_PARAMETER, sizeof(link));
    return link;
}
