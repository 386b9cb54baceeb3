// The DSpark draft path: runs the draft model and the Markov chain, round by round.
#pragma once

#include "dspark-chain.h"
#include "dspark-context.h"
#include "dspark-rounds.h"

class dspark_drafter {
  public:
    // Call between loading a draft and making its context. False, with the reason logged, if it misfits its target.
    static bool prepare(const common_params_speculative & params,
                        const llama_model *               draft,
                        const llama_model *               target,
                        llama_context_params &            context_params);

    dspark_drafter(const common_params_speculative & params, uint32_t n_seq);

    void draft(dspark_requests & requests);
    void process(const common_batch & ran);
    void end(llama_seq_id seq, llama_pos pos_end);

    dspark_rounds rounds;

  private:
    // One proposal for each sequence of the round, or none if the draft failed.
    std::vector<dspark_proposal> propose(dspark_requests & requests, int n_rows);
    void                         give_up();

    llama_seq_id    n_seq;
    float           min_confidence;
    llama_context * ctx;
    dspark_chain    chain;
    dspark_context  context;
    common_batch    batch;
    bool            has_failed = false;
};
