// What steps cost on this device, learnt from the steps that are run anyway.
#pragma once

#include <array>
#include <cstdint>
#include <iosfwd>
#include <map>
#include <utility>

namespace dspark {

constexpr int MAX_DRAFT_LENGTH = 47;  // of a proposal
constexpr int MAX_MODEL_LENGTH = 16;  // of the part that a model drafts

using by_length = std::array<double, MAX_DRAFT_LENGTH + 1>;

struct step_load {
    int n_requests;  // generating at once
    int depth;       // their mean number of tokens in context
};

// In plain steps.
struct step_prices {
    by_length step;
    double    pass;    // of the draft model
    double    second;  // of the clock
};

// A Kalman filter on the logarithms of all the times. They move together with heat, battery and other programs, and
// lengths are like their neighbours, so each sample also corrects the times that were not measured.
class step_costs {
  public:
    void record_step(step_load load, int length, double seconds);
    void record_pass(step_load load, double seconds);

    // Each step's time is lowered by `optimism` standard deviations, so that a length is tried if it might pay.
    step_prices prices(step_load load, double optimism) const;

    bool knows_plain_step(step_load load) const;

    void write(std::ostream & out) const;

    // Keeps nothing, and returns false, if the text is damaged or of another version.
    bool read(std::istream & in);

  private:
    // A long step is priced as the next multiple of 4 tokens, which the kernels work in.
    static constexpr int N_SHORT = 16;
    static constexpr int STRIDE  = 4;
    static constexpr int PASS    = N_SHORT + (MAX_DRAFT_LENGTH + 1 - N_SHORT) / STRIDE;
    static constexpr int N_TIMES = PASS + 1;  // the steps by length, then the pass

    static int index_of(int length) { return length < N_SHORT ? length : N_SHORT + (length - N_SHORT) / STRIDE; }

    static int length_at(int index) { return index < N_SHORT ? index : N_SHORT + (index - N_SHORT + 1) * STRIDE - 1; }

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

    static key key_of(step_load load);
    table      guess_table(key k) const;
    table &    table_of(step_load load);

    std::map<key, table> tables;
};

}  // namespace dspark
