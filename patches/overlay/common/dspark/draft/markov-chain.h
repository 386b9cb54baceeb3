// Picks a draft's tokens from left to right, each with the Markov term of the one before it.
//
// The stock graph multiplies the whole vocabulary by the Markov matrix once per token. Only the leading candidates of
// the output head get that term here. On a GPU with our kernels, the draft's graph does the same.
#pragma once

#include "../src/dspark/draft/heads.h"
#include "dspark/sampling/rules.h"
#include "dspark/schedule/acceptance.h"

#include <optional>
#include <vector>

namespace dspark {

class markov_chain {
  public:
    // 0 candidates means all.
    markov_chain(llama_context * draft, int n_candidates);

    // Call for each sequence before the draft runs.
    void announce(llama_seq_id seq, int n_rows, draw_settings first);

    // Afterwards, for each row of the batch in turn. Nothing if the draft's output is not finite, and no token if the
    // rules leave none. A GPU has picked already, so there they can only turn its token down.
    std::optional<token_guess> next(llama_token                 previous,
                                    int                         row,
                                    draft_rules &               rules,
                                    const draft_rules::tokens & proposed);

  private:
    // A tensor's rows in host memory.
    struct matrix {
        explicit matrix(const ggml_tensor * tensor);

        const char * row(int64_t index) const { return data + index * tensor->nb[1]; }

        void widen(int64_t index, float * out) const;

        const ggml_tensor * tensor;
        const char *        data;
        std::vector<char>   copy;
    };

    std::optional<token_guess> read_device_pick(const float * output) const;

    float confidence_of(const float * hidden) const;
    void  gather_candidates(int row);
    void  add_markov_terms();

    llama_context * draft;

    std::shared_ptr<device_markov> device;  // or else the host has these two
    std::optional<matrix>          markov_in;
    std::optional<matrix>          markov_out;

    std::shared_ptr<const head_shortlist> shortlist;  // or else the draft gives every logit

    std::vector<float> confidence_weights;
    float              confidence_bias = 0.0f;
    int                n_candidates;

    std::vector<float>            state;  // the previous token's row of markov_in
    std::vector<float>            scratch;
    std::vector<llama_token_data> candidates;
};

}  // namespace dspark
