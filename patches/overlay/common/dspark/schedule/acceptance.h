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
    float agreement  = 0.0f;  // set by the scheduler: 1 if the other source has the same token, -1 if it objects
};

struct token_proposal {
    std::vector<int32_t>        tokens;
    std::vector<token_evidence> evidence;  // per token
};

// Logistic regression on the evidence and the position, updated as a Kalman filter. It starts by mostly believing the
// confidence, and a handful of rounds overrule that.
class chance_calibration {
  public:
    chance_calibration();

    double logit(int position, token_evidence evidence) const;

    // `chance` is what was expected, with the ease of the text.
    void observe(int position, token_evidence evidence, double chance, bool was_right);

  private:
    enum { CONFIDENCE, MARGIN, AGREEMENT, FIRST_POSITION, N_TERMS = FIRST_POSITION + MAX_DRAFT_LENGTH };

    using terms = std::array<double, N_TERMS>;

    static terms terms_of(int position, token_evidence evidence);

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
    text_ease();

    // Allows for a jump with this chance.
    void blur(double chance);

    // Returns the chance that it gave the token.
    double observe(double logit, bool was_right);

    // The logit of one token that is as likely as these are on average.
    double typical(const std::vector<double> & logits) const;

    // How many tokens with these logits are expected to be accepted, by the number verified.
    by_length expected(const std::vector<double> & logits) const;

  private:
    static constexpr int N_LEVELS = 15;

    using by_level = std::array<double, N_LEVELS>;

    static double   level(int index);
    static by_level chances(double logit);

    by_level belief = {};
};

}  // namespace dspark
