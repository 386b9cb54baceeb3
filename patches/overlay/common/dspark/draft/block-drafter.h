// A DSpark draft: one pass of the draft model over a whole block, and then the Markov chain.
#pragma once

#include "feature-cache.h"
#include "markov-chain.h"
#include "source.h"

namespace dspark {

class block_drafter final : public draft_source {
  public:
    // Call between loading a draft and making its context. False, with the reason logged, if it misfits its target.
    static bool prepare(const common_params_speculative & params,
                        const llama_model *               draft,
                        const llama_model *               target,
                        llama_context_params &            context_params);

    block_drafter(const common_params_speculative & params, uint32_t n_seq);

    int max_length() const override { return block_size; }

    bool is_stepwise() const override { return false; }

    bool process(const common_batch & ran, const std::vector<bool> & generating) override;
    bool catch_up(const model_draft & draft) override;
    bool extend(std::vector<model_draft> & drafts) override;

    bool end(llama_seq_id seq, llama_pos pos_end) override { return context.flush(seq, pos_end); }

  private:
    bool pick_tokens(model_draft & draft, int first_row);

    int             block_size;
    float           min_confidence;
    llama_context * ctx;
    markov_chain    chain;
    feature_cache   context;
    common_batch    batch;
};

}  // namespace dspark
