// The chance that the target accepts a drafted token, given that it accepted those before it.
#pragma once

#include "dspark-costs.h"

#include <array>

// What the draft says of its own token, as logits.
struct dspark_evidence {
    float confidence = 0.0f;  // from the confidence head; 0 without one
    float margin     = 0.0f;  // of the chosen token over all the others
};

// Logistic regression on the evidence and the position, updated as a Kalman filter. It starts by believing the
// confidence head, and a handful of rounds overrule that.
class dspark_acceptance {
  public:
    dspark_acceptance();

    double chance(int position, dspark_evidence evidence) const;
    void   observe(int position, dspark_evidence evidence, bool accepted);

  private:
    enum { CONFIDENCE, MARGIN, BIAS, FIRST_POSITION, N_TERMS = FIRST_POSITION + DSPARK_MAX_LENGTH };

    using terms = std::array<double, N_TERMS>;

    static terms terms_of(int position, dspark_evidence evidence);

    terms                      weights    = {};
    std::array<terms, N_TERMS> covariance = {};
};
