// What the host-side DSpark drafter (common/dspark-drafter.cpp) needs from a draft model.
#pragma once

#include "llama.h"

#include <string>

struct llama_dspark_heads {
    const ggml_tensor * markov_in;        // [rank, n_vocab]
    const ggml_tensor * markov_out;       // [rank, n_vocab]
    const ggml_tensor * confidence;       // [n_embd + rank], or null
    const ggml_tensor * confidence_bias;  // [1], or null
};

// True for a DSpark draft with a plain Markov head, the full vocabulary and a dense backbone.
LLAMA_API bool llama_dspark_is_plain(const llama_model * draft);

// What keeps a DFlash-family draft from working with this target. Empty if nothing does.
LLAMA_API std::string llama_dspark_misfit(const llama_model * draft, const llama_model * target);

// Hands the Markov and confidence heads to the caller. From then on the draft's graph stops at the output head, and
// gives the hidden states of its output rows as nextn embeddings.
LLAMA_API llama_dspark_heads llama_dspark_take_heads(llama_context * draft);
