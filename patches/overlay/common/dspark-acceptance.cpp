#include "dspark-acceptance.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace {

constexpr double SLOPE_VARIANCE    = 0.3;
constexpr double BIAS_VARIANCE     = 3.0;
constexpr double POSITION_VARIANCE = 0.15;
constexpr double DRIFT             = 0.001;  // the share of each variance that comes back per observation: texts change

double bounded(float logit) {
    return std::isnan(logit) ? 0.0 : std::clamp<double>(logit, -5.0, 5.0);
}

template <typename Terms> double dot(const Terms & a, const Terms & b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

double prior_variance(int term, int bias) {
    return term < bias ? SLOPE_VARIANCE : term == bias ? BIAS_VARIANCE : POSITION_VARIANCE;
}

}  // namespace

dspark_acceptance::dspark_acceptance() {
    weights[CONFIDENCE] = 1.0;
    for (int i = 0; i < N_TERMS; ++i) {
        covariance[i][i] = prior_variance(i, BIAS);
    }
}

dspark_acceptance::terms dspark_acceptance::terms_of(int position, dspark_evidence evidence) {
    terms x                      = {};
    x[CONFIDENCE]                = bounded(evidence.confidence);
    x[MARGIN]                    = bounded(evidence.margin) / 2;
    x[BIAS]                      = 1.0;
    x[FIRST_POSITION + position] = 1.0;
    return x;
}

double dspark_acceptance::chance(int position, dspark_evidence evidence) const {
    return 1.0 / (1.0 + std::exp(-dot(weights, terms_of(position, evidence))));
}

void dspark_acceptance::observe(int position, dspark_evidence evidence, bool accepted) {
    const terms  x = terms_of(position, evidence);
    const double p = chance(position, evidence);

    terms gain;
    for (int i = 0; i < N_TERMS; ++i) {
        gain[i] = dot(covariance[i], x);
    }
    // the floor keeps one surprise from throwing the weights far past the truth
    const double information = std::max(p * (1.0 - p), 0.02);
    const double damping     = 1.0 / (1.0 + information * dot(gain, x));
    for (int i = 0; i < N_TERMS; ++i) {
        weights[i] += gain[i] * damping * (accepted - p);
        for (int j = 0; j < N_TERMS; ++j) {
            covariance[i][j] -= gain[i] * gain[j] * damping * information;
        }
        covariance[i][i] += DRIFT * std::max(0.0, prior_variance(i, BIAS) - covariance[i][i]);
    }
}
