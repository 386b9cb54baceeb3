// Picks a draft's tokens from left to right, each with the Markov term of the one before it.
//
// The stock graph multiplies the whole vocabulary by the Markov matrix once per token. Only the leading candidates of
// the output head get that term here, which is little enough work for the host on every backend.
#pragma once

#include "../src/llama-dspark.h"
#include "dspark-acceptance.h"
#include "dspark-sampling.h"

#include <vector>

class dspark_chain {
  public:
    struct pick {
        llama_token     token;
        dspark_evidence evidence;
    };

    // 0 candidates means all.
    dspark_chain(const llama_dspark_heads & heads, int n_candidates);

    // `logits` and `hidden` are one row of the draft's output.
    pick next(llama_token previous, const float * logits, const float * hidden, const dspark_draw & draw);

  private:
    // A tensor's rows in host memory.
    struct matrix {
        explicit matrix(const ggml_tensor * tensor);

        const char * row(int64_t index) const { return data + index * tensor->nb[1]; }

        void widen(int64_t index, float * out) const;

        const ggml_tensor * tensor;
        const char *        data;
        std::vector<char>   copy;
    };

    void gather_candidates(const float * logits);
    void add_markov_terms();
    void truncate(const dspark_draw & draw);

    matrix             markov_in;
    matrix             markov_out;
    std::vector<float> confidence_weights;
    float              confidence_bias = 0.0f;
    int                n_candidates;

    std::vector<float>            state;  // the previous token's row of markov_in
    std::vector<float>            scratch;
    std::vector<llama_token_data> candidates;
};
