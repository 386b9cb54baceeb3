// The samplers that replace llama.cpp's `dist` and `top-p`: the same distribution, with shared noise and no full sort.
#pragma once

#include "llama.h"

#include <vector>

struct common_params_sampling;

namespace dspark {

// What a drafter needs in order to guess the next draws of a sampler chain.
struct draw_settings {
    uint32_t seed     = 0;
    int64_t  position = 0;  // of the next token

    float   temperature = 0.0f;
    int32_t top_k       = 0;
    float   top_p       = 1.0f;
    float   min_p       = 0.0f;
};

llama_sampler * make_top_p_sampler(const common_params_sampling & params);
llama_sampler * make_dist_sampler(const common_params_sampling & params);

// Greedy, if the chain does not end in our `dist`.
draw_settings next_draw(const llama_sampler * chain);

// llama_sampler_get_seed(), for chains that may end in our `dist`.
uint32_t seed_of(const llama_sampler * chain);

// Fills `tokens` with only those of an output's tokens that the chain could draw, usually a few dozen, and readies the
// chain for them. False if it needs them all.
bool keep_drawable(llama_sampler *                 chain,
                   const common_params_sampling &  params,
                   llama_context *                 ctx,
                   int                             output,
                   std::vector<llama_token_data> & tokens);

// What the target would draw, if its logits were a draft's.
struct draw_guess {
    llama_token token  = LLAMA_TOKEN_NULL;  // if no logit is finite
    float       margin = 0.0f;              // over all the others, as a logit
};

// The tokens that have any real chance of being that guess.
void gather_guessable(const float * logits, int n_vocab, float temperature, std::vector<llama_token_data> & candidates);

// The candidates must be finite, and are used up. `attempt` is 1 after a grammar has rejected the first draw.
draw_guess guess_among(std::vector<llama_token_data> & candidates, const draw_settings & draw, int attempt = 0);

}  // namespace dspark
