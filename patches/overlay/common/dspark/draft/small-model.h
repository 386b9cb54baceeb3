// An ordinary small model as the draft. It writes one token per pass, with the noise of the target's sampler.
#pragma once

#include "source.h"

namespace dspark {

// Its cache holds the start of each sequence, since the server edits it together with the target's. Whatever is
// missing at the end goes in when a draft needs it.
class small_model final : public draft_source {
  public:
    // False where llama.cpp's own path has to serve: without --draft-length, or if the model cannot take tokens back.
    static bool is_wanted(const common_params_speculative & params);

    // Throws if the vocabularies differ.
    small_model(const common_params_speculative & params, uint32_t n_seq);

    int max_length() const override { return MAX_MODEL_LENGTH; }

    bool is_stepwise() const override { return true; }

    bool process(const common_batch & ran, const std::vector<bool> & generating) override;
    bool catch_up(const model_draft & draft) override;
    bool extend(std::vector<model_draft> & drafts) override;

  private:
    llama_pos cached_to(llama_seq_id seq) const;
    int       add(llama_token token, llama_pos pos, llama_seq_id seq, bool is_output);
    void      add_up_to(const model_draft & draft, llama_pos end);
    bool      pick_token(model_draft & draft, int row);
    bool      run();

    llama_context * ctx;
    common_batch    batch;
    int             n_vocab;  // that both models have
    float           min_confidence;
};

}  // namespace dspark
