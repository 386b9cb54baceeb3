// The chance that the target accepts a proposed token, given that it accepted those before it.
//
// Its logit is the sum of two parts: what the token's evidence is worth, which is learnt slowly, and how easy the text
// is just now, which can change from one token to the next.
#pragma once

#include "costs.h"

#include <array>
#include <cstdint>
#include <vector>

namespace dspark {

// What a source says of its own token, as logits.
struct token_evidence {
    float confidence = 0.0f;  // from the confidence head; 0 without one
    float margin     = 0.0f;  // of the chosen token over all the others
    float agreement  = 0.0f;  // set by the joiner: 1 if another source has the same token, -1 if one objects
};

constexpr int32_t NO_TOKEN = -1;

struct token_guess {
    int32_t        token = NO_TOKEN;
    token_evidence evidence;
};

using token_guesses = std::vector<token_guess>;

// All but the first cost no pass of a model.
enum token_origin { FROM_MODEL, FROM_CONTEXT, FROM_MEMORY, FROM_GRAMMAR, N_ORIGINS };

// What each source expects at one place of a proposal, after the tokens that were taken before it.
struct proposal_place {
    std::array<token_guess, N_ORIGINS> guesses;
    token_origin                       taken = FROM_MODEL;

    int32_t token() const { return guesses[taken].token; }
};

using token_proposal = std::vector<proposal_place>;

// Logistic regression on the evidence and the position, updated as a Kalman filter. It starts by mostly believing the
// confidence, and a handful of rounds overrule that.
class chance_calibration {
  public:
    explicit chance_calibration(token_origin origin);

    double logit(int position, token_evidence evidence) const;

    // `chance` is what was expected, with the ease of the text.
    void observe(int position, token_evidence evidence, double chance, bool was_right);

  private:
    enum { CONFIDENCE, MARGIN, AGREEMENT, FIRST_POSITION, N_TERMS = FIRST_POSITION + 8 };

    using terms = std::array<double, N_TERMS>;

    terms terms_of(int position, token_evidence evidence) const;

    bool                       is_model;
    terms                      weights    = {};
    terms                      usual      = {};  // the mean of each term
    std::array<terms, N_TERMS> covariance = {};
    double                     bias       = 0.0;
    int                        n_observed = 0;
};

// A belief over a few levels of ease. The text may jump to any level at any token, so the belief is steady while the
// text is, and yet no run of bad luck leaves it too sure to be corrected by one good draft.
class text_ease {
  public:
    static constexpr int N_LEVELS = 15;

    using by_level = std::array<double, N_LEVELS>;

    explicit text_ease(token_origin origin);

    // Allows for a jump with this chance.
    void blur(double chance);

    // Returns the chance that it gave the token.
    double observe(double logit, bool was_right);

    // The logit of one token that is as likely as these are on average.
    double typical(const std::vector<double> & logits) const;

    double chance(double logit) const;

    // Of a token with this logit, at each level.
    static by_level chances(double logit);

    // For looking along a proposal, on a copy: keeps the part of the belief in which a token is right, and returns the
    // chance of all those so far.
    double suppose_right(const by_level & right);

  private:
    static double   level(int index);
    static by_level bell(double spread_below, double spread_above);

    const by_level * prior;
    by_level         belief = {};
};

}  // namespace dspark
