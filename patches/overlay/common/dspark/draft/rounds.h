// Runs a server's rounds: gets proposals from the draft model and the other sources as the scheduler directs, times the
// steps, and keeps their costs between runs.
#pragma once

#include "dspark/schedule/scheduler.h"
#include "reply-sources.h"
#include "source.h"

#include <map>
#include <memory>
#include <optional>
#include <random>

namespace dspark {

using draft_requests = std::vector<common_speculative_draft_params>;

class round_runner {
  public:
    // The model may be null.
    round_runner(const common_params_speculative & params, uint32_t n_seq, std::unique_ptr<draft_source> model);

    int max_length() const { return longest; }

    // Comes before any reply.
    void attach(const llama_context * target);

    // Comes before begin(), which comes again if the reply has had to wait for room.
    void introduce(llama_seq_id seq, reply_facts given) { sequences[seq].facts = std::move(given); }

    void begin(llama_seq_id seq);
    void end(llama_seq_id seq, llama_pos pos_end);

    // Fills in the results of the requests that are drafting. The target's step follows, and then process().
    void draft(draft_requests & requests);
    void process(const common_batch & ran);

  private:
    struct sequence {
        reply_facts                  facts;
        bool                         is_generating = false;
        std::optional<reply_sources> sources;        // from its first round on
        llama_pos                    scored_to = 0;  // the position of the last token that those know of
        llama_tokens                 verified;       // what the last round put after it
    };

    bool is_auto() const { return settings.length == draft_params::LENGTH_AUTO; }

    std::vector<bool> generating() const;

    int          longest_for(int n_requests) const;
    void         follow(llama_seq_id seq, const common_speculative_draft_params & request);
    free_sources sources_for(llama_seq_id seq, const common_speculative_draft_params & request);
    int          run_model(std::vector<model_draft> & drafts, const round_offers & offers);
    int          choose(const round_offers & offers);
    void         hand_over(const model_draft & draft, const round_offer & offer, int allowed, int n_passes);
    void         give_up();
    void         save_costs() const;

    draft_params                        settings;
    std::unique_ptr<draft_source>       model;
    bool                                had_model;
    int                                 shortest;
    int                                 model_length;
    std::vector<double>                 simulated_rates;  // from --spec-synth-*
    std::mt19937                        simulated_luck;
    int                                 longest;
    std::optional<vocabulary_spelling>  spelling;
    round_scheduler                     scheduler;
    std::map<std::string, reply_memory> memories;  // by owner
    penalty_record                      penalties;
    std::vector<sequence>               sequences;

    // of this round
    step_load load       = { 0, 0 };
    int       length     = 0;
    int64_t   started_us = 0;  // of the target's step; 0 once it has run
};

}  // namespace dspark
