// Decides, from numbers alone, whether to run the draft model in a round, and how many tokens to verify.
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

// What one pass of the draft model gives.
enum class pass_kind { NO_MODEL, WHOLE_DRAFT, ONE_TOKEN };

// What one request could verify in this round.
struct round_offer {
    int            seq        = 0;
    bool           is_sampled = false;
    token_proposal proposal;
    int            n_sure = 0;  // the first places, which another pass of the model would leave as they are
};

using round_offers = std::vector<round_offer>;

class round_scheduler {
  public:
    round_scheduler(int model_length, pass_kind pass);

    // A new reply starts, or the text no longer follows on from the last round.
    void begin(int seq);

    // Of a guess being right, if the tokens before it are.
    double chance(const round_offer & offer, token_origin origin, int position, token_evidence evidence) const;

    // The offers hold what can be guessed without the model. No more than `longest` tokens can be verified.
    void open(step_load load, const round_offers & offers, int longest);

    bool wants_pass(const round_offers & offers, int n_passes_done);

    // The time that the model took, before its first pass, to read what was written while it rested.
    void record_catch_up(const round_offers & offers, double seconds);

    // Returns how many tokens to verify; 0 for a plain step.
    int choose(const round_offers & offers);

    // The target's choice does not depend on what was drafted, so it shows whether a guess was right whether or not
    // that was verified.
    void score(int seq, int32_t token);

    step_costs costs;

  private:
    // A proposal that is being scored.
    struct track {
        token_proposal proposal;
        size_t         n_scored   = 0;  // all of them, once the text has parted from it
        size_t         n_verified = 0;
        bool           is_sampled = false;

        bool is_open() const { return n_scored < proposal.size(); }
    };

    struct sequence {
        std::array<text_ease, N_ORIGINS> eases = { text_ease(FROM_MODEL), text_ease(FROM_CONTEXT),
                                                   text_ease(FROM_MEMORY), text_ease(FROM_GRAMMAR) };

        track   latest;         // for the other sources' guesses
        track   drafted;        // for the model's, which a later round without a pass does not replace
        int     n_drafted = 0;  // its guesses there
        int     n_right   = 0;
        int64_t n_rested  = 0;  // rounds since the model last ran
        int     n_copied  = 0;  // tokens that those rounds accepted, which the model has yet to read
    };

    // A guess without its token.
    struct prospect {
        token_origin   origin;
        token_evidence evidence;
    };

    using prospects = std::vector<prospect>;

    // Follows a proposal, for the tokens that are expected to be accepted by the number verified.
    struct forecast {
        std::array<text_ease, N_ORIGINS> eases;
        std::array<double, N_ORIGINS>    survivals = { 1.0, 1.0, 1.0, 1.0 };

        by_length tokens = {};
        int       length = 0;

        void add(token_origin origin, const text_ease::by_level & right);
    };

    struct curve {
        by_length tokens   = {};
        int       length   = 0;
        int       n_unpaid = 0;  // of its last tokens, each of which would take one more pass
    };

    // Tokens are per request, and time is in plain steps.
    struct outcome {
        int    length = 0;
        double tokens = 1.0;
        double time   = 1.0;
    };

    using curves = std::vector<curve>;  // per offer

    double   logit(const round_offer & offer, const prospect & guess, int position) const;
    forecast look_along(const round_offer & offer, int n_places) const;
    curves   expected(const round_offers & offers) const;

    std::vector<curves> imagine_drafts(const round_offers & offers, int n_passes_done, bool is_alone) const;

    double worth(const outcome & o) const { return o.tokens - speed * o.time; }

    outcome best_round(const curves & drafted, int n_more_passes, const curves & in_hand) const;
    outcome outlook(const std::vector<curves> & drafts, const curves & in_hand, int n_passes_done) const;
    int     spread_over_rounds(const round_offers & offers, const curves & in_hand, int length) const;
    int     rest_factor() const;
    bool    would_a_good_draft_pay() const;
    bool    is_probe_due(const round_offers & offers) const;

    int  count_copied(const round_offers & offers) const;
    bool is_catching_up_due(const round_offers & offers, double gain);
    void blur(sequence & s, double chance) const;
    void set_prices(double optimism, size_t n_offers);
    void settle(outcome round, const curves & in_hand);
    void remember_passes(const round_offer & offer);
    bool score_guess(sequence & s, const track & t, token_origin origin, int32_t token);

    int       model_length;
    pass_kind pass;
    unsigned  n_rounds         = 0;
    int       n_misses         = 0;     // drafts in a row without one right token
    double    catch_up_seconds = 0.0;
    double    reading_share    = 0.08;  // of a pass, that catching up on a token takes
    double    forgone          = 0.0;   // tokens, lately, by not catching up
    double    allowance;                // the time that may still be spent on trying unlikely lengths

    std::map<int, sequence>         sequences;
    std::vector<chance_calibration> calibrations[2];  // greedy, sampled; by origin
    std::deque<prospects>           recent_passes[2];

    // of this round
    step_load           load         = { 1, 0 };
    int                 longest      = 0;
    step_prices         prices       = {};
    bool                is_plain_due = false;
    double              speed        = 1.0;  // the tokens that later rounds would make of a plain step's time
    std::vector<curves> usual_drafts;
};

}  // namespace dspark
