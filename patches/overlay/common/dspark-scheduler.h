// Decides, from numbers alone, whether to draft in a round and how many of the drafted tokens to verify.
//
// A round is plan(), then choose() if it drafts, then finish(). All requests get the same length, which keeps their
// attention apart and the costs comparable.
#pragma once

#include "dspark-acceptance.h"
#include "dspark-costs.h"

#include <map>
#include <vector>

// One request's draft.
struct dspark_proposal {
    std::vector<dspark_evidence> evidence;        // per drafted token
    bool                         is_sampled = false;
    int                          n_verified = 0;  // these two are for finish()
    int                          n_accepted = 0;
};

class dspark_scheduler {
  public:
    // A draft that is free is always made in full, and only its verification is decided.
    explicit dspark_scheduler(int max_length, bool is_draft_free = false);

    // How many tokens to draft; 0 for a plain step.
    int plan(dspark_load load);

    // How many of them to verify.
    int choose(const std::vector<dspark_proposal> & proposals);

    // Learns from a round that drafted. Its times go to `costs` first.
    void finish(const std::vector<dspark_proposal> & proposals);

    dspark_costs costs;

  private:
    // How drafting has gone of late, for one number of requests. Tokens are per request, and time is in plain steps.
    struct record {
        double gain      = 1.0;  // tokens per round beyond what plain steps give in the same time
        double tokens    = 1.0;
        double time      = 1.0;
        int    rest      = 0;  // plain steps until the next probe
        bool   is_probe  = false;
        int    n_drafted = 0;

        std::vector<double> use;  // per position, how often it was verified
    };

    std::vector<double> expected_tokens(const std::vector<dspark_proposal> & proposals) const;
    int                 best_length(const std::vector<double> & tokens, double speed, int shortest) const;

    int                   max_length;
    bool                  is_draft_free;
    dspark_load           load = { 1, 0 };
    std::map<int, record> records;
    dspark_acceptance     acceptance[2];  // greedy, sampled
};
