// Decides, from numbers alone, whether to run the draft model in a round, whose tokens to verify, and how many.
//
// A round is open(), a pass of the model for as long as wants_pass(), and choose(). Every generated token then goes to
// score(). All requests get the same length, which keeps their attention apart and the costs comparable.
#pragma once

#include "acceptance.h"
#include "costs.h"

#include <deque>
#include <map>
#include <vector>

namespace dspark {

enum proposal_origin { FROM_MODEL, FROM_LOOKUP, N_ORIGINS };

// What one pass of the draft model gives.
enum class pass_kind { NO_MODEL, WHOLE_DRAFT, ONE_TOKEN };

// What one request could verify in this round.
struct round_offer {
    int             seq        = 0;
    bool            is_sampled = false;
    token_proposal  proposals[N_ORIGINS];
    proposal_origin chosen = FROM_MODEL;  // set by choose()
};

using round_offers = std::vector<round_offer>;

class round_scheduler {
  public:
    round_scheduler(int max_length, pass_kind pass);

    // A new reply starts, or the text no longer follows on from the last round.
    void begin(int seq);

    // The offers hold what lookup found.
    void open(step_load load, const round_offers & offers);

    bool wants_pass(round_offers & offers, int n_passes_done);

    // The time that the model took, before its first pass, to read what was written while it rested.
    void record_catch_up(double seconds) { catch_up_seconds = seconds; }

    // Returns how many tokens to verify; 0 for a plain step.
    int choose(round_offers & offers);

    // The target's choice does not depend on what was drafted, so it shows whether a proposal was right whether or not
    // that was verified.
    void score(int seq, int32_t token);

    step_costs costs;

  private:
    // One origin's record in one reply.
    struct track {
        text_ease      ease;
        token_proposal latest;
        size_t         n_right    = 0;      // of its tokens, so far
        bool           is_open    = false;  // more of them can be scored
        bool           is_sampled = false;
    };

    struct sequence {
        track   tracks[N_ORIGINS];
        int64_t n_rested = 0;  // tokens since the model last ran
    };

    // Tokens are per request, and time is in plain steps.
    struct outcome {
        int    length = 0;
        double tokens = 1.0;
        double time   = 1.0;
    };

    using curves = std::vector<by_length>;  // per offer, the tokens expected to be accepted

    std::vector<double> logits_of(const round_offer & offer, proposal_origin origin) const;
    curves              expected(const round_offers & offers, proposal_origin origin) const;
    std::vector<curves> imagine_drafts(const round_offers & offers) const;

    double worth(const outcome & o) const { return o.tokens - speed * o.time; }

    outcome best_round(const curves & model, int n_drafted, const curves & lookup) const;
    outcome outlook(const std::vector<curves> & drafts, const curves & lookup, int n_passes_done) const;
    bool    would_a_good_draft_pay() const;
    bool    is_probe_due(const round_offers & offers) const;

    void set_prices(double optimism, size_t n_offers);
    void settle(outcome round, const curves & model, const curves & lookup);

    int       max_length;
    pass_kind pass;
    unsigned  n_rounds         = 0;
    double    catch_up_seconds = 0.0;
    double    allowance;  // the time that may still be spent on trying unlikely lengths

    std::map<int, sequence>                 sequences;
    chance_calibration                      calibrations[N_ORIGINS][2];  // greedy, sampled
    std::deque<std::vector<token_evidence>> recent_passes[2];

    // of this round
    step_load           load         = { 1, 0 };
    step_prices         prices       = {};
    bool                is_plain_due = false;
    double              speed        = 1.0;  // the tokens that later rounds would make of a plain step's time
    std::vector<curves> fresh_drafts;
};

}  // namespace dspark
