#include "dspark-costs.h"

#include <algorithm>
#include <cmath>
#include <istream>
#include <ostream>
#include <string>

namespace {

constexpr const char * HEADER = "dspark-costs 1";

constexpr int     N_WARM_UP     = 3;     // first samples, of which the lowest counts: disturbances only ever add time
constexpr int     N_TO_TRUST    = 2;     // the very first step of a size also pays for its memory
constexpr int64_t MAX_AGE       = 2048;  // steps after which a cost is no longer trusted
constexpr double  MAX_SURPRISE  = 0.25;  // in log time
constexpr double  COST_RATE     = 0.03;
constexpr double  PACE_RATE     = 0.15;
constexpr double  HOPEFUL_TOKEN = 0.04;  // the least that one more token per request is guessed to cost

}  // namespace

dspark_costs::key dspark_costs::key_of(dspark_load load) {
    int bucket = 0;
    for (int limit = 512; load.depth >= limit && bucket < 20; limit *= 2) {
        ++bucket;
    }
    return { load.n_requests, bucket };
}

const dspark_costs::table & dspark_costs::table_of(dspark_load load) const {
    static const table empty = {};
    const auto         found = tables.find(key_of(load));
    return found == tables.end() ? empty : found->second;
}

void dspark_costs::record(entry & e, double seconds) {
    const double log_cost = std::log(std::max(seconds, 1e-9)) - log_pace;
    if (e.n_samples < N_WARM_UP) {
        e.log_cost = e.n_samples == 0 ? log_cost : std::min(e.log_cost, log_cost);
    } else {
        const double surprise = std::clamp(log_cost - e.log_cost, -MAX_SURPRISE, MAX_SURPRISE);
        const double doubt    = std::min(0.5, (n_steps - e.last_step) / 500.0);
        e.log_cost += surprise * std::max({ COST_RATE, 1.0 / e.n_samples, doubt });
        log_pace += surprise * PACE_RATE;
    }
    e.n_samples = std::min(e.n_samples + 1, 1000);
    e.last_step = n_steps;
}

void dspark_costs::record_step(dspark_load load, int length, double seconds) {
    ++n_steps;
    record(tables[key_of(load)][length], seconds);
}

void dspark_costs::record_draft(dspark_load load, double seconds) {
    // its cost varies with the rows that are drafted, which says nothing of the pace
    const double kept = log_pace;
    entry &      e    = tables[key_of(load)][DRAFT];
    record(e, seconds);
    e.n_samples = std::min(e.n_samples, 8);
    log_pace    = kept;
}

double dspark_costs::step(dspark_load load, int length) const {
    const table & t = table_of(load);

    const auto measured = [&](int i) {
        return t[0].n_samples > 0 && age(load, i) <= MAX_AGE;
    };
    const auto cost = [&](int i) {
        return i == 0 ? 1.0 : std::max(1.0, std::exp(t[i].log_cost - t[0].log_cost));
    };

    int below = length;
    while (below > 0 && !measured(below)) {
        --below;
    }
    for (int above = length + 1; below < length && above <= DSPARK_MAX_LENGTH; ++above) {
        if (measured(above)) {
            return cost(below) + (cost(above) - cost(below)) * (length - below) / (above - below);
        }
    }
    const double slope = below > 0 ? (cost(below) - 1.0) / below : 0.0;
    return cost(below) + std::max(0.7 * slope, HOPEFUL_TOKEN * load.n_requests) * (length - below);
}

double dspark_costs::draft(dspark_load load) const {
    const table & t = table_of(load);
    return t[0].n_samples > 0 && t[DRAFT].n_samples >= N_TO_TRUST ? std::exp(t[DRAFT].log_cost - t[0].log_cost) : 0.0;
}

int64_t dspark_costs::age(dspark_load load, int length) const {
    const entry & e = table_of(load)[length];
    return e.n_samples >= N_TO_TRUST ? n_steps - e.last_step : INT64_MAX;
}

void dspark_costs::write(std::ostream & out) const {
    out << HEADER << '\n';
    for (const auto & [k, t] : tables) {
        for (int i = 0; i <= DRAFT; ++i) {
            if (t[i].n_samples > 0) {
                out << k.first << ' ' << k.second << ' ' << (i == DRAFT ? -1 : i) << ' ' << t[i].n_samples << ' '
                    << std::exp(t[i].log_cost + log_pace) << '\n';
            }
        }
    }
}

bool dspark_costs::read(std::istream & in) {
    std::string header;
    if (!std::getline(in, header) || header.substr(0, header.find('\r')) != HEADER) {
        return false;
    }
    std::map<key, table> stored;
    for (key k; in >> k.first;) {
        int    length    = 0;
        int    n_samples = 0;
        double seconds   = 0.0;
        if (!(in >> k.second >> length >> n_samples >> seconds) || length < -1 || length > DSPARK_MAX_LENGTH ||
            n_samples < 1 || !(seconds > 0.0)) {
            return false;
        }
        stored[k][length < 0 ? DRAFT : length] = { std::log(seconds) - log_pace, n_samples, n_steps };
    }
    if (!in.eof()) {
        return false;
    }
    tables = std::move(stored);
    return true;
}
