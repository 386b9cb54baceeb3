// A model that drafts. It only makes tokens: round_runner decides when, and how many of them are verified.
#pragma once

#include "dspark/sampling/rules.h"
#include "joiner.h"
#include "speculative.h"

#include <vector>

namespace dspark {

// One request's draft in this round.
struct model_draft {
    llama_seq_id                            seq;
    const common_speculative_draft_params * request;
    draft_rules *                           rules;
    proposal_joiner                         joiner;
    bool                                    is_done = false;  // the model has no more to add
};

// A method returns false if the model failed to run. The source is then never called again.
class draft_source {
  public:
    virtual ~draft_source() = default;

    virtual int max_length() const = 0;

    // True if a pass gives one token, and false if it gives the whole draft.
    virtual bool is_stepwise() const = 0;

    // Sees every batch that the target has run. `generating` is by sequence, and false during a prompt.
    virtual bool process(const common_batch & ran, const std::vector<bool> & generating) = 0;

    // Takes in what was generated while the model rested. This is timed apart from the pass.
    virtual bool catch_up(const model_draft & draft) = 0;

    // Runs one pass, and gives its guesses to each joiner. A stepwise model's are for the first place that is not sure.
    virtual bool extend(std::vector<model_draft> & drafts) = 0;

    // A reply has ended just before this position.
    virtual bool end(llama_seq_id /*seq*/, llama_pos /*pos_end*/) { return true; }
};

}  // namespace dspark
