// Runs a server's rounds: gets proposals from the draft model and from lookup as the scheduler directs, times the
// steps, and keeps their costs between runs.
#pragma once

#include "dspark-lookup.h"
#include "dspark-scheduler.h"
#include "dspark-source.h"

#include <memory>
#include <random>

using dspark_requests = std::vector<common_speculative_draft_params>;

class dspark_rounds {
  public:
    // Without a model, lookup is the only source.
    dspark_rounds(const common_params_speculative & params, uint32_t n_seq, std::unique_ptr<dspark_source> model);

    int max_length() const { return longest; }

    void begin(llama_seq_id seq);
    void end(llama_seq_id seq, llama_pos pos_end);

    // Fills in the results of the requests that are drafting. The target's step follows, and then process().
    void draft(dspark_requests & requests);
    void process(const common_batch & ran);

  private:
    struct sequence {
        dspark_lookup lookup;
        llama_pos     scored_to = -1;  // the position of the last token that the scheduler knows of
    };

    bool is_auto() const { return settings.length == common_params_dspark::LENGTH_AUTO; }

    void score(llama_seq_id seq, const common_speculative_draft_params & request);
    void run_model(std::vector<dspark_draft> & drafts, dspark_offers & offers);
    int  choose(dspark_offers & offers);
    void give_up();
    void save_costs() const;

    common_params_dspark           settings;
    std::unique_ptr<dspark_source> model;
    int                            shortest;
    int                            longest;
    std::vector<double>            simulated_rates;  // from --spec-synth-*
    std::mt19937                   simulated_luck;
    bool                           offers_lookup;
    dspark_scheduler               scheduler;
    std::vector<sequence>          sequences;
    std::vector<bool>              generating;

    // of this round
    dspark_load load       = { 0, 0 };
    int         length     = 0;
    int64_t     started_us = 0;  // of the target's step; 0 once it has run
};
