// Notices a reply that repeats itself exactly.
#pragma once

#include "server-common.h"

#include <algorithm>
#include <array>

class dspark_loop {
  public:
    // True once the latest `limit` tokens or more are one passage over and over. A limit of 0 never is.
    bool add(llama_token token, int limit) {
        for (int period = 1; limit > 0 && period <= std::min(n_tokens, MAX_PERIOD); ++period) {
            int & run = runs[period - 1];
            run       = token == latest[(n_tokens - period) % MAX_PERIOD] ? run + 1 : 0;
            is_found |= run + period >= std::max(limit, MIN_REPEATS * period);
        }
        latest[n_tokens++ % MAX_PERIOD] = token;
        return is_found;
    }

    bool is_found = false;

  private:
    static constexpr int MAX_PERIOD  = 512;
    static constexpr int MIN_REPEATS = 4;

    std::array<llama_token, MAX_PERIOD> latest   = {};
    std::array<int, MAX_PERIOD>         runs     = {};  // by period: latest tokens that equal the one a period before
    int                                 n_tokens = 0;
};
