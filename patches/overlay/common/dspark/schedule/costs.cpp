#include "costs.h"

#include <algorithm>
#include <cmath>
#include <istream>
#include <optional>
#include <ostream>
#include <string>

namespace dspark {

namespace {

constexpr const char * HEADER = "dspark-costs 1";

// First guesses: a step of 8 tokens costs 2 plain steps, and a pass of the draft a fifth of one.
constexpr double TOKENS_PER_STEP = 7.0;
constexpr int    USUAL_LENGTH    = 7;
constexpr double FIRST_PASS      = 0.2;
constexpr double CHEAPEST_TOKEN  = 0.005;

// Variances of log time.
constexpr double UNKNOWN_PACE    = 100.0;
constexpr double CHANGED_PACE    = 0.25;
constexpr double PACE_DRIFT      = 0.0004;  // per step
constexpr double STEEPNESS       = 0.5;     // of the whole curve, relative to the first guess
constexpr double BEND            = 0.04;    // of its start, which is steep where arithmetic binds even one token
constexpr double KNEE            = 0.002;   // of each length, and all after it
constexpr double ODD_LENGTH      = 0.003;   // of each length alone
constexpr double UNKNOWN_PASS    = 1.0;
constexpr double FIRST_NOISE     = 0.005;
constexpr double LEAST_NOISE     = 0.001;
constexpr double DOUBTFUL_SAMPLE = 0.09;

constexpr double SHAPE_DRIFT   = 0.003;  // the share of the first uncertainty that comes back per step
constexpr double CHANGED_SHAPE = 0.5;    // and when the speed jumps
constexpr double NOISE_RATE    = 0.05;
constexpr double OUTLIER       = 3.0;    // standard deviations
constexpr double MOST_SLOWING  = 0.7;    // of log time, that one sample can show
constexpr int    MAX_SAMPLES   = 1000;
constexpr int    FEW_SAMPLES   = 3;

}  // namespace

step_costs::table::table(int n_requests) : covariance(), shape(), noise(FIRST_NOISE) {
    for (int index = 0; index < PASS; ++index) {
        log_time[index] = std::log1p(n_requests * length_at(index) / (TOKENS_PER_STEP - 1 + n_requests));
    }
    const auto bend = [](int index) {
        return length_at(index) / (length_at(index) + 1.0);
    };
    for (int a = 0; a < PASS; ++a) {
        for (int b = 0; b < PASS; ++b) {
            shape[a][b] = STEEPNESS * log_time[a] * log_time[b] + BEND * bend(a) * bend(b) + KNEE * std::min(a, b) +
                          ODD_LENGTH * (a == b);
        }
    }
    log_time[PASS]    = std::log(FIRST_PASS);
    shape[PASS][PASS] = UNKNOWN_PASS;
    loosen(UNKNOWN_PACE, 1.0);
}

void step_costs::table::loosen(double pace_variance, double shape_share) {
    for (int a = 0; a < N_TIMES; ++a) {
        for (int b = 0; b < N_TIMES; ++b) {
            covariance[a][b] += shape_share * (shape[a][b] - covariance[a][b]) + pace_variance;
        }
    }
}

void step_costs::table::correct(int index, double surprise, double variance) {
    const vector shared = covariance[index];
    const double total  = shared[index] + variance;
    for (int a = 0; a < N_TIMES; ++a) {
        log_time[a] += surprise * shared[a] / total;
        for (int b = 0; b < N_TIMES; ++b) {
            covariance[a][b] -= shared[a] * shared[b] / total;
        }
    }
}

// Disturbances only ever add time. So a fast sample is believed at once, and a slow one when it happens again.
void step_costs::table::record(int index, double seconds) {
    const double surprise = std::log(std::max(seconds, 1e-9)) - log_time[index];
    const double doubt    = covariance[index][index];
    const double usual    = OUTLIER * std::sqrt(noise + LEAST_NOISE);
    const double possible = OUTLIER * std::sqrt(noise + doubt);
    const bool   is_slow  = surprise > usual;

    if (doubt > UNKNOWN_PACE / 2) {
        correct(index, surprise, DOUBTFUL_SAMPLE);
    } else if (index == PASS) {
        // passes differ in the tokens that they catch up on, so they say little of the pace
        correct(index, std::min(surprise, possible), DOUBTFUL_SAMPLE);
    } else if (!is_warm[index] || (is_slow && !was_slow[index] && !last_was_slow)) {
        // the first step of a size also pays for its memory
        correct(index, std::min(surprise, 2 * usual), DOUBTFUL_SAMPLE);
    } else {
        if (std::fabs(surprise) > possible) {
            loosen(CHANGED_PACE, CHANGED_SHAPE);
        }
        correct(index, std::min(surprise, MOST_SLOWING), noise);
    }

    if (index != PASS && is_warm[index]) {
        const double seen = std::min(surprise * surprise, possible * possible) * noise / (noise + doubt);
        noise             = std::max(LEAST_NOISE, noise + NOISE_RATE * (seen - noise));
        last_was_slow     = is_slow;
    }
    was_slow[index]  = is_slow;
    is_warm[index]   = true;
    n_samples[index] = std::min(n_samples[index] + 1, MAX_SAMPLES);
}

step_costs::key step_costs::key_of(step_load load) {
    int bucket = 0;
    for (int limit = 512; load.depth >= limit && bucket < 20; limit *= 2) {
        ++bucket;
    }
    return { load.n_requests, bucket };
}

// A new depth starts from the nearest one that is known.
step_costs::table step_costs::guess_table(key k) const {
    const table * nearest  = nullptr;
    int           distance = INT32_MAX;
    for (const auto & [other, t] : tables) {
        if (other.first == k.first && std::abs(other.second - k.second) < distance) {
            nearest  = &t;
            distance = std::abs(other.second - k.second);
        }
    }
    if (!nearest) {
        return table(k.first);
    }
    table guess     = *nearest;
    guess.n_samples = {};
    guess.loosen(CHANGED_PACE, std::min(1.0, distance * CHANGED_SHAPE / 2));
    return guess;
}

step_costs::table & step_costs::table_of(step_load load) {
    const key  k     = key_of(load);
    const auto found = tables.find(k);
    return found != tables.end() ? found->second : tables.emplace(k, guess_table(k)).first->second;
}

void step_costs::record_step(step_load load, int length, double seconds) {
    if (length != length_at(index_of(length))) {
        return;
    }
    table & t = table_of(load);
    t.loosen(PACE_DRIFT, SHAPE_DRIFT);
    t.record(index_of(length), seconds);
}

void step_costs::record_pass(step_load load, double seconds) {
    table_of(load).record(PASS, seconds);
}

step_prices step_costs::prices(step_load load, double optimism) const {
    const auto           found = tables.find(key_of(load));
    std::optional<table> guessed;
    const table &        t = found != tables.end() ? found->second : guessed.emplace(guess_table(key_of(load)));

    const auto hoped = [&](int index) {
        return t.log_time[index] - optimism * std::sqrt(t.covariance[index][index]);
    };
    step_prices prices;
    for (int length = 0, known = USUAL_LENGTH; length <= MAX_DRAFT_LENGTH; ++length) {
        const int index = index_of(length);
        double    price = std::exp(hoped(index) - hoped(0));
        if (length > known && !t.is_warm[index]) {
            // logarithms can bend a guess upwards without end, and a length that looks too dear is never tried
            price = std::min(price, 1.0 + (prices.step[known] - 1.0) * length_at(index) / known);
        } else if (length > known && length == length_at(index)) {
            known = length;
        }
        prices.step[length] = std::max(price, 1.0 + CHEAPEST_TOKEN * length);
    }
    prices.pass   = std::exp(t.log_time[PASS] - t.log_time[0]);
    prices.second = std::exp(-t.log_time[0]);
    return prices;
}

bool step_costs::knows_plain_step(step_load load) const {
    const auto found = tables.find(key_of(load));
    return found != tables.end() && found->second.n_samples[0] >= FEW_SAMPLES;
}

void step_costs::write(std::ostream & out) const {
    out << HEADER << '\n';
    for (const auto & [k, t] : tables) {
        for (int i = 0; i < N_TIMES; ++i) {
            if (t.n_samples[i] > 0) {
                out << k.first << ' ' << k.second << ' ' << (i == PASS ? -1 : length_at(i)) << ' ' << t.n_samples[i]
                    << ' ' << std::exp(t.log_time[i]) << '\n';
            }
        }
    }
}

bool step_costs::read(std::istream & in) {
    std::string header;
    if (!std::getline(in, header) || header.substr(0, header.find('\r')) != HEADER) {
        return false;
    }
    std::map<key, table> stored;
    for (key k; in >> k.first;) {
        int    length    = 0;
        int    n_samples = 0;
        double seconds   = 0.0;
        if (!(in >> k.second >> length >> n_samples >> seconds) || k.first < 1 || k.first > UINT16_MAX ||
            k.second < 0 || length < -1 || length > MAX_DRAFT_LENGTH || n_samples < 1 || !(seconds > 0.0)) {
            return false;
        }
        table &   t     = stored.try_emplace(k, k.first).first->second;
        const int index = length < 0 ? PASS : index_of(length);
        t.correct(index, std::log(seconds) - t.log_time[index], DOUBTFUL_SAMPLE / n_samples / n_samples + LEAST_NOISE);
        t.n_samples[index] = std::min(n_samples, MAX_SAMPLES);
    }
    if (!in.eof()) {
        return false;
    }
    for (auto & [k, t] : stored) {
        t.loosen(CHANGED_PACE, 0.0);
    }
    tables = std::move(stored);
    return true;
}

}  // namespace dspark
