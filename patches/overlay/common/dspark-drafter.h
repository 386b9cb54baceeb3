// The DSpark draft path: runs the draft model, the Markov chain and the scheduler, round by round.
#pragma once

#include "dspark-chain.h"
#include "dspark-context.h"
#include "dspark-scheduler.h"
#include "speculative.h"

class dspark_drafter {
  public:
    // Call between loading a draft and making its context. False, with the reason logged, if it misfits its target.
    static bool prepare(const common_params_speculative & params,
                        const llama_model *               draft,
                        const llama_model *               target,
                        llama_context_params &            context_params);

    dspark_drafter(const common_params_speculative & params, uint32_t n_seq);

    int max_length() const { return longest; }

    void begin(llama_seq_id seq);
    void draft(std::vector<common_speculative_draft_params> & requests);
    void process(const common_batch & batch);
    void accept(llama_seq_id seq, int n_accepted);
    void end(llama_seq_id seq, llama_pos pos_end);

  private:
    struct round {
        dspark_load                  load       = { 0, 0 };
        int                          length     = 0;
        int64_t                      started_us = 0;  // of the target's step; 0 once it has run
        std::vector<llama_seq_id>    seqs;
        std::vector<dspark_proposal> proposals;       // one for each of `seqs`, or none
    };

    bool propose(std::vector<common_speculative_draft_params> & requests, int n_rows);
    void give_up();
    void save_costs() const;

    common_params_dspark settings;
    float                min_confidence;
    int                  shortest;
    llama_context *      ctx;
    int                  longest;
    dspark_chain         chain;
    dspark_context       context;
    dspark_scheduler     scheduler;
    common_batch         batch;
    std::vector<bool>    is_generating;
    round                current;
    bool                 has_failed = false;
};
