// llama.cpp's n-gram lookup under our scheduler, for a model that has no draft.
#pragma once

#include "dspark-rounds.h"

class dspark_lookup {
  public:
    dspark_lookup(const common_params_speculative & params, uint32_t n_seq);

    void draft(dspark_requests & requests);

    void process(const common_batch & ran) { rounds.end_step(ran); }

    void end(llama_seq_id seq, llama_pos /*pos_end*/) { rounds.end(seq); }

    dspark_rounds rounds;

  private:
    struct guess {
        llama_pos   pos   = -1;
        llama_token token = LLAMA_TOKEN_NULL;
    };

    std::vector<guess> first_guesses;  // per sequence, from its latest draft
};
