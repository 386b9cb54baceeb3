// What steps cost on this device, learnt from the steps that are run anyway.
#pragma once

#include <array>
#include <cstdint>
#include <iosfwd>
#include <map>
#include <utility>

constexpr int DSPARK_MAX_LENGTH = 16;

using dspark_by_length = std::array<double, DSPARK_MAX_LENGTH + 1>;

struct dspark_load {
    int n_requests;  // generating at once
    int depth;       // their mean number of tokens in context
};

// In plain steps.
struct dspark_prices {
    dspark_by_length step;
    double           pass;    // of the draft model
    double           second;  // of the clock
};

// A Kalman filter on the logarithms of all the times. They move together with heat, battery and other programs, and
// lengths are like their neighbours, so each sample also corrects the times that were not measured.
class dspark_costs {
  public:
    void record_step(dspark_load load, int length, double seconds);
    void record_pass(dspark_load load, double seconds);

    // Each step's time is lowered by `optimism` standard deviations, so that a length is tried if it might pay.
    dspark_prices prices(dspark_load load, double optimism) const;

    bool knows_plain_step(dspark_load load) const;

    void write(std::ostream & out) const;

    // Keeps nothing, and returns false, if the text is damaged or of another version.
    bool read(std::istream & in);

  private:
    static constexpr int PASS    = DSPARK_MAX_LENGTH + 1;
    static constexpr int N_TIMES = PASS + 1;  // the steps by length, then the pass

    using key    = std::pair<int, int>;
    using vector = std::array<double, N_TIMES>;
    using matrix = std::array<vector, N_TIMES>;

    struct table {
        explicit table(int n_requests);

        void loosen(double pace_variance, double shape_share);
        void correct(int index, double surprise, double variance);
        void record(int index, double seconds);

        vector log_time;
        matrix covariance;
        matrix shape;  // the covariance of times relative to the plain step, before any is measured
        double noise;  // the variance of a sample

        std::array<int, N_TIMES>  n_samples     = {};
        std::array<bool, N_TIMES> is_warm       = {};  // has run in this process
        std::array<bool, N_TIMES> was_slow      = {};
        bool                      last_was_slow = false;
    };

    static key key_of(dspark_load load);
    table      guess_table(key k) const;
    table &    table_of(dspark_load load);

    std::map<key, table> tables;
};
