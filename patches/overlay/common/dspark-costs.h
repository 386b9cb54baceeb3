// What steps cost on this device, learnt from the steps that are run anyway.
#pragma once

#include <array>
#include <cstdint>
#include <iosfwd>
#include <map>
#include <utility>

constexpr int DSPARK_MAX_LENGTH = 16;

struct dspark_load {
    int n_requests;  // generating at once
    int depth;       // their mean number of tokens in context
};

// A time is the device's current pace times the cost of that kind of step. The pace follows heat, battery and other
// programs quickly, so costs that were measured at different times stay comparable.
class dspark_costs {
  public:
    void record_step(dspark_load load, int length, double seconds);
    void record_draft(dspark_load load, double seconds);

    // Both are in plain steps. What was never measured is guessed low, so that it gets tried if it might pay.
    double step(dspark_load load, int length) const;
    double draft(dspark_load load) const;

    // Steps recorded since this length was; very many if it is yet to be measured.
    int64_t age(dspark_load load, int length) const;

    void write(std::ostream & out) const;

    // Keeps nothing, and returns false, if the text is damaged or of another version.
    bool read(std::istream & in);

  private:
    struct entry {
        double  log_cost  = 0.0;
        int     n_samples = 0;
        int64_t last_step = 0;
    };

    static constexpr int DRAFT = DSPARK_MAX_LENGTH + 1;

    using key   = std::pair<int, int>;
    using table = std::array<entry, DRAFT + 1>;  // by length, then the draft

    static key    key_of(dspark_load load);
    const table & table_of(dspark_load load) const;
    void          record(entry & e, double seconds);

    std::map<key, table> tables;
    double               log_pace = 0.0;
    int64_t              n_steps  = 0;
};
