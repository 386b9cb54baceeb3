// Runs the scheduler on a server's rounds, wherever their drafts come from, and keeps its costs between runs.
//
// A round is open(), then propose() if it drafts, start_step(), end_step(), and accept() for each verified draft.
#pragma once

#include "dspark-scheduler.h"
#include "speculative.h"

using dspark_requests = std::vector<common_speculative_draft_params>;

class dspark_rounds {
  public:
    dspark_rounds(const common_params_speculative & params, int max_length, uint32_t n_seq, bool is_draft_free);

    int max_length() const { return longest; }

    bool is_generating(llama_seq_id seq) const { return generating[seq]; }

    // Those that take part in this round.
    const std::vector<llama_seq_id> & seqs() const { return current.seqs; }

    void begin(llama_seq_id seq) { generating[seq] = true; }

    void end(llama_seq_id seq);

    // Learns from the last round, and returns how many tokens to draft in this one.
    int open(const dspark_requests & requests);

    // Takes a proposal for each of seqs(), and cuts the requests' drafts to the length that is worth verifying.
    void propose(dspark_requests & requests, std::vector<dspark_proposal> proposals, int64_t draft_started_us);

    void start_step() { current.started_us = ggml_time_us(); }

    void end_step(const common_batch & ran);
    void accept(llama_seq_id seq, int n_accepted);

    // For a draft that was not verified: whether the plain step gave its first token.
    void score_first(llama_seq_id seq, bool was_right);

  private:
    struct round {
        dspark_load                  load       = { 0, 0 };
        int                          length     = 0;
        int64_t                      started_us = 0;  // of the target's step; 0 once it has run
        std::vector<llama_seq_id>    seqs;
        std::vector<dspark_proposal> proposals;       // one for each of `seqs`, or none
    };

    bool is_auto() const { return settings.length == common_params_dspark::LENGTH_AUTO; }

    dspark_proposal * proposal_of(llama_seq_id seq);
    void              save_costs() const;

    common_params_dspark settings;
    int                  shortest;
    int                  longest;
    dspark_scheduler     scheduler;
    std::vector<bool>    generating;
    round                current;
};
