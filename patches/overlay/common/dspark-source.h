// A model that drafts. It only makes tokens: dspark_rounds decides when, and how many of them are verified.
#pragma once

#include "dspark-acceptance.h"
#include "speculative.h"

#include <vector>

// One request's draft in this round.
struct dspark_draft {
    llama_seq_id                            seq;
    const common_speculative_draft_params * request;
    dspark_proposal                         proposal;  // starts empty
};

// A method returns false if the model failed to run. The source is then never called again.
class dspark_source {
  public:
    virtual ~dspark_source() = default;

    virtual int max_length() const = 0;

    // True if a pass gives one token, and false if it gives the whole draft.
    virtual bool is_stepwise() const = 0;

    // Sees every batch that the target has run. `generating` is by sequence, and false during a prompt.
    virtual bool process(const common_batch & ran, const std::vector<bool> & generating) = 0;

    // Takes in what was generated while the model rested. This is timed apart from the pass.
    virtual bool catch_up(const dspark_draft & draft) = 0;

    // Runs one pass, and appends its tokens to each proposal until that holds `n_tokens`.
    virtual bool extend(std::vector<dspark_draft> & drafts, int n_tokens) = 0;

    // The target is about to run the first `n_kept` tokens of this draft, and not the others.
    virtual void keep(const dspark_draft & /*draft*/, int /*n_kept*/) {}

    // A reply has ended just before this position.
    virtual bool end(llama_seq_id /*seq*/, llama_pos /*pos_end*/) { return true; }
};
