// An ordinary small model as the draft. It writes one token per pass, with the noise of the target's sampler.
#pragma once

#include "dspark-source.h"

// Its cache holds the start of each sequence, since the server edits it together with the target's. Whatever is
// missing at the end goes in when a draft needs it.
class dspark_small_model final : public dspark_source {
  public:
    // False where llama.cpp's own path has to serve: without --draft-length, or if the model cannot take tokens back.
    static bool is_wanted(const common_params_speculative & params);

    // Throws if the vocabularies differ.
    dspark_small_model(const common_params_speculative & params, uint32_t n_seq);

    int max_length() const override { return DSPARK_MAX_LENGTH; }

    bool is_stepwise() const override { return true; }

    bool process(const common_batch & ran, const std::vector<bool> & generating) override;
    bool catch_up(const dspark_draft & draft) override;
    bool extend(std::vector<dspark_draft> & drafts, int n_tokens) override;
    void keep(const dspark_draft & draft, int n_kept) override;

  private:
    llama_pos cached_to(llama_seq_id seq) const;
    int       add(llama_token token, llama_pos pos, llama_seq_id seq, bool is_output);
    void      add_missing(const dspark_draft & draft);
    bool      run();

    llama_context * ctx;
    common_batch    batch;
    int             n_vocab;  // that both models have
    float           min_confidence;
};
