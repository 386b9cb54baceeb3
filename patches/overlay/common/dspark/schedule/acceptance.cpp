#include "acceptance.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace dspark {

namespace {

constexpr double FIRST_CONFIDENCE  = 0.5;
constexpr double FIRST_MARGIN      = 0.1;
constexpr double FIRST_AGREEMENT   = 0.7;
constexpr double SLOPE_VARIANCE    = 0.12;
constexpr double POSITION_VARIANCE = 0.05;
constexpr double DRIFT             = 0.001;  // the share of each variance that comes back per observation
constexpr int    USUAL_SPAN        = 50;     // observations

constexpr double LEVEL_STEP  = 0.7;
constexpr double USUAL_EASE  = 1.2;
constexpr double EASE_SPREAD = 1.7;
constexpr double COPY_BELOW  = 1.3;
constexpr double COPY_ABOVE  = 0.3;

double bounded(float logit) {
    return std::isnan(logit) ? 0.0 : std::clamp<double>(logit, -5.0, 5.0);
}

template <typename Terms> double dot(const Terms & a, const Terms & b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

double prior_variance(bool is_position) {
    return is_position ? POSITION_VARIANCE : SLOPE_VARIANCE;
}

}  // namespace

// The other sources' confidences are our own estimates, and so are taken at their word.
chance_calibration::chance_calibration(token_origin origin) : is_model(origin == FROM_MODEL) {
    bias                = is_model ? 0.0 : -USUAL_EASE;
    weights[CONFIDENCE] = is_model ? FIRST_CONFIDENCE : 1.0;
    weights[MARGIN]     = FIRST_MARGIN;
    weights[AGREEMENT]  = is_model ? 0.0 : FIRST_AGREEMENT;  // a model has seen the context itself
    for (int i = 0; i < N_TERMS; ++i) {
        covariance[i][i] = prior_variance(i >= FIRST_POSITION);
    }
}

chance_calibration::terms chance_calibration::terms_of(int position, token_evidence evidence) const {
    terms x                                                  = {};
    x[CONFIDENCE]                                            = bounded(evidence.confidence);
    x[MARGIN]                                                = bounded(evidence.margin) / 2;
    x[AGREEMENT]                                             = evidence.agreement;
    x[std::min<int>(FIRST_POSITION + position, N_TERMS - 1)] = is_model;
    return x;
}

double chance_calibration::logit(int position, token_evidence evidence) const {
    return bias + dot(weights, terms_of(position, evidence));
}

// The ease accounts for the usual token, so the weights learn only from how a token differs from that.
void chance_calibration::observe(int position, token_evidence evidence, double chance, bool was_right) {
    terms x    = terms_of(position, evidence);
    n_observed = std::min(n_observed + 1, USUAL_SPAN);
    for (int i = 0; i < N_TERMS; ++i) {
        usual[i] += (x[i] - usual[i]) / (n_observed + 1);
        x[i] -= usual[i];
    }

    terms gain;
    for (int i = 0; i < N_TERMS; ++i) {
        gain[i] = dot(covariance[i], x);
    }
    // the floor keeps one surprise from throwing the weights far past the truth
    const double information = std::max(chance * (1.0 - chance), 0.02);
    const double damping     = 1.0 / (1.0 + information * dot(gain, x));
    const double step        = damping * (was_right - chance);
    for (int i = 0; i < N_TERMS; ++i) {
        weights[i] += gain[i] * step;
        for (int j = 0; j < N_TERMS; ++j) {
            covariance[i][j] -= gain[i] * gain[j] * damping * information;
        }
        covariance[i][i] += DRIFT * std::max(0.0, prior_variance(i >= FIRST_POSITION) - covariance[i][i]);
    }
    // a head that is always far too sure, or unsure, would push the ease out of its range
    const double usual_logit = bias + dot(weights, usual) - step * dot(gain, usual);
    bias                     = (is_model ? std::clamp(usual_logit, -2.0, 2.5) : usual_logit) - dot(weights, usual);
}

double text_ease::level(int index) {
    return LEVEL_STEP * (index - N_LEVELS / 2);
}

text_ease::by_level text_ease::chances(double logit) {
    static const double ratio = std::exp(-LEVEL_STEP);

    by_level chances;
    double   against = std::exp(-logit - level(0));
    for (double & chance : chances) {
        chance = 1.0 / (1.0 + against);
        against *= ratio;
    }
    return chances;
}

text_ease::by_level text_ease::bell(double spread_below, double spread_above) {
    by_level weights;
    for (int i = 0; i < N_LEVELS; ++i) {
        const double distance = level(i) - USUAL_EASE;
        weights[i]            = std::exp(-0.5 * std::pow(distance / (distance < 0.0 ? spread_below : spread_above), 2));
    }
    const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
    for (double & weight : weights) {
        weight /= sum;
    }
    return weights;
}

// The confidence of a copy already grows with each token that it gets right, so its ease has less to add.
text_ease::text_ease(token_origin origin) {
    static const by_level wide = bell(EASE_SPREAD, EASE_SPREAD), narrow = bell(COPY_BELOW, COPY_ABOVE);

    prior  = origin == FROM_MODEL ? &wide : &narrow;
    belief = *prior;
}

void text_ease::blur(double chance) {
    for (int i = 0; i < N_LEVELS; ++i) {
        belief[i] += chance * ((*prior)[i] - belief[i]);
    }
}

double text_ease::observe(double logit, bool was_right) {
    const by_level right    = chances(logit);
    const double   expected = dot(belief, right);
    for (int i = 0; i < N_LEVELS; ++i) {
        belief[i] *= std::max(was_right ? right[i] : 1.0 - right[i], 1e-9);
    }
    const double sum = std::accumulate(belief.begin(), belief.end(), 0.0);
    for (double & share : belief) {
        share /= sum;
    }
    return expected;
}

double text_ease::typical(const std::vector<double> & logits) const {
    double ease = 0.0;
    for (int i = 0; i < N_LEVELS; ++i) {
        ease += belief[i] * level(i);
    }
    double right = 1e-9;
    double wrong = 1e-9;
    for (double logit : logits) {
        const double chance = 1.0 / (1.0 + std::exp(-logit - ease));
        right += chance;
        wrong += 1.0 - chance;
    }
    return std::log(right / wrong) - ease;
}

double text_ease::suppose_right(const by_level & right) {
    double sum = 0.0;
    for (int i = 0; i < N_LEVELS; ++i) {
        sum += belief[i] *= right[i];
    }
    return sum;
}

double text_ease::chance(double logit) const {
    return dot(belief, chances(logit));
}

}  // namespace dspark
