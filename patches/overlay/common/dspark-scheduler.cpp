#include "dspark-scheduler.h"

#include <algorithm>
#include <cmath>

namespace {

constexpr double  PROBE_SHARE   = 0.012;  // of the time, that probes may waste while drafting does not pay
constexpr int     MAX_REST      = 400;
constexpr double  RECENT        = 0.15;   // the weight of the latest round
constexpr double  PROBE_WEIGHT  = 0.4;    // probes are rare, so each counts for more
constexpr double  RARELY_USED   = 0.15;
constexpr int     EXPLORE_EVERY = 16;
constexpr int64_t STALE         = 256;  // steps after which a cost is measured again

void follow(double & mean, double value, double weight) {
    mean += weight * (value - mean);
}

}  // namespace

dspark_scheduler::dspark_scheduler(int max_length, bool is_draft_free) :
    max_length(std::min(max_length, DSPARK_MAX_LENGTH)),
    is_draft_free(is_draft_free) {}

int dspark_scheduler::plan(dspark_load now) {
    load       = now;
    record & r = records[load.n_requests];
    r.use.resize(max_length, 1.0);

    if (r.rest > 0) {
        r.rest--;
        return 0;
    }
    // every other cost is relative to the plain step
    if (costs.age(load, 0) > STALE) {
        return 0;
    }
    // each drafted token has a cost, so draft just one more than tends to be verified
    const int n_used = std::count_if(r.use.begin(), r.use.end(), [](double use) { return use > RARELY_USED; });
    return is_draft_free ? max_length : std::min(n_used + 1, max_length);
}

// By verified length, from 0.
std::vector<double> dspark_scheduler::expected_tokens(const std::vector<dspark_proposal> & proposals) const {
    std::vector<double> tokens = { 1.0 };
    std::vector<double> alive(proposals.size(), 1.0);
    for (size_t position = 0;; ++position) {
        double sum = -1.0;
        for (size_t i = 0; i < proposals.size(); ++i) {
            if (position < proposals[i].evidence.size()) {
                alive[i] *= acceptance[proposals[i].is_sampled].chance(position, proposals[i].evidence[position]);
                sum = std::max(sum, 0.0) + alive[i];
            }
        }
        if (sum < 0.0) {
            return tokens;
        }
        tokens.push_back(tokens.back() + sum / load.n_requests);
    }
}

// Time is worth the tokens that later rounds would make of it, at `speed`.
int dspark_scheduler::best_length(const std::vector<double> & tokens, double speed, int shortest) const {
    const auto worth = [&](int length) {
        return tokens[length] - speed * costs.step(load, length);
    };

    int best = std::min<int>(shortest, tokens.size() - 1);
    for (int length = best + 1; length < static_cast<int>(tokens.size()); ++length) {
        best = worth(length) > worth(best) ? length : best;
    }
    return best;
}

int dspark_scheduler::choose(const std::vector<dspark_proposal> & proposals) {
    record &   r      = records[load.n_requests];
    const auto tokens = expected_tokens(proposals);

    // a probe that verified nothing would learn nothing
    const int best = best_length(tokens, std::max(1.0, r.tokens / r.time), r.is_probe ? 1 : 0);

    // a cost that was measured too high would otherwise rule its length out for good
    if (++r.n_drafted % EXPLORE_EVERY == 0) {
        for (int length : { best + 1, best - 1 }) {
            if (length > 0 && length < static_cast<int>(tokens.size()) && costs.age(load, length) > EXPLORE_EVERY * 2) {
                return length;
            }
        }
    }
    return best;
}

void dspark_scheduler::finish(const std::vector<dspark_proposal> & proposals) {
    for (const dspark_proposal & p : proposals) {
        for (int position = 0; position < std::min(p.n_accepted + 1, p.n_verified); ++position) {
            acceptance[p.is_sampled].observe(position, p.evidence[position], position < p.n_accepted);
        }
    }

    // judged by what such a round is now expected to give, which is steadier than what this one gave
    record &   r      = records[load.n_requests];
    const auto tokens = expected_tokens(proposals);
    const auto time   = [&](int length) {
        return costs.step(load, length) + costs.draft(load);
    };
    const int    length = best_length(tokens, std::max(1.0, r.tokens / r.time), 0);
    const int    timid  = best_length(tokens, 1.0, 0);
    const double weight = std::max(r.is_probe ? PROBE_WEIGHT : RECENT, 1.0 / (r.n_drafted + 1));

    follow(r.tokens, tokens[length], weight);
    follow(r.time, time(length), weight);
    follow(r.gain, tokens[timid] - time(timid), weight);
    for (int position = 0; position < static_cast<int>(r.use.size()); ++position) {
        // a draft that was used to its end may have been cut too short
        follow(r.use[position], position < length + (length + 1 == static_cast<int>(tokens.size())), weight);
    }

    r.is_probe = r.gain < 0.0 && !is_draft_free;
    if (r.is_probe) {
        const int    probed = best_length(tokens, 1.0, 1);
        const double loss   = -r.gain + (tokens[timid] - time(timid)) - (tokens[probed] - time(probed));
        r.rest              = std::min<double>(MAX_REST, std::ceil(loss / PROBE_SHARE));
    }
}
