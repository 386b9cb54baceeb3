// Runs a server's rounds: gets proposals from the draft model and from lookup as the scheduler directs, times the
// steps, and keeps their costs between runs.
#pragma once

#include "dspark/schedule/scheduler.h"
#include "lookup.h"
#include "reply-facts.h"
#include "source.h"

#include <memory>
#include <random>

namespace dspark {

using draft_requests = std::vector<common_speculative_draft_params>;

class round_runner {
  public:
    // Without a model, lookup is the only source.
    round_runner(const common_params_speculative & params, uint32_t n_seq, std::unique_ptr<draft_source> model);

    int max_length() const { return longest; }

    // Comes before begin(), which comes again if the reply has had to wait for room.
    void introduce(llama_seq_id seq, reply_facts given) { facts[seq] = std::move(given); }

    void begin(llama_seq_id seq);
    void end(llama_seq_id seq, llama_pos pos_end);

    // Fills in the results of the requests that are drafting. The target's step follows, and then process().
    void draft(draft_requests & requests);
    void process(const common_batch & ran);

  private:
    struct sequence {
        context_lookup lookup;
        llama_pos      scored_to = -1;  // the position of the last token that the scheduler knows of
    };

    bool is_auto() const { return settings.length == draft_params::LENGTH_AUTO; }

    void score(llama_seq_id seq, const common_speculative_draft_params & request);
    void run_model(std::vector<model_draft> & drafts, round_offers & offers);
    int  choose(round_offers & offers);
    void give_up();
    void save_costs() const;

    draft_params                  settings;
    std::unique_ptr<draft_source> model;
    int                           shortest;
    int                           longest;
    std::vector<double>           simulated_rates;  // from --spec-synth-*
    std::mt19937                  simulated_luck;
    bool                          offers_lookup;
    round_scheduler               scheduler;
    std::vector<sequence>         sequences;
    std::vector<bool>             generating;
    std::vector<reply_facts>      facts;

    // of this round
    step_load load       = { 0, 0 };
    int       length     = 0;
    int64_t   started_us = 0;  // of the target's step; 0 once it has run
};

}  // namespace dspark
