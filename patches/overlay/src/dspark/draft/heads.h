// What the DSpark drafter (common/dspark/draft/block-drafter.cpp) needs from a draft model.
#pragma once

#include "llama.h"

#include <map>
#include <memory>
#include <string>
#include <vector>

namespace dspark {

struct draft_heads {
    ggml_tensor * markov_in;        // [rank, n_vocab]
    ggml_tensor * markov_out;       // [rank, n_vocab]
    ggml_tensor * confidence;       // [n_embd + rank], or null
    ggml_tensor * confidence_bias;  // [1], or null
};

// True for a DSpark draft with a plain Markov head, the full vocabulary and a dense backbone.
LLAMA_API bool is_plain_draft(const llama_model * draft);

// What keeps a DFlash-family draft from working with this target. Empty if nothing does.
LLAMA_API std::string draft_misfit(const llama_model * draft, const llama_model * target);

// Hands the Markov and confidence heads to the caller. From then on the draft's graph stops at the output head, and
// gives the hidden states of its output rows as nextn embeddings.
LLAMA_API draft_heads take_heads(llama_context * draft);

//
// The output head on the CPU, for the tokens that its sketch ranks highest
//

struct head_shortlist {
    std::vector<std::vector<llama_token_data>> rows;  // by row of the latest batch, in no order
};

// Call before the draft first runs, which then gives these in place of logits. Null, with nothing changed, if the draft
// has no sketch, is not on a CPU that reads one, or would gain nothing.
LLAMA_API std::shared_ptr<const head_shortlist> use_shortlist(llama_context * draft, int n_candidates);

//
// The chain on a GPU, from where only its picks come back
//

constexpr int DEVICE_CANDIDATES = 1024;

// How one row's token is drawn.
struct device_draw {
    uint64_t noise_key;
    float    temperature;
    int32_t  top_k;
    float    top_p;
    float    min_p;
};

// What a row's nextn embedding then starts with.
struct device_pick {
    float token;       // -1 if no score was finite
    float margin;
    float confidence;  // without the head's bias
};

struct device_markov {
    draft_heads                                      heads;
    std::map<llama_seq_id, std::vector<device_draw>> draws;  // the caller sets one for each row of a batch
};

// Call before the draft first runs. Null, with nothing changed, if the heads are not on a device that can run it.
LLAMA_API std::shared_ptr<device_markov> markov_on_device(llama_context * draft, const draft_heads & heads);

}  // namespace dspark
