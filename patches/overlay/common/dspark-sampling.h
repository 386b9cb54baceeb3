// The samplers that replace llama.cpp's `dist` and `top-p`: the same distribution, with shared noise and no full sort.
#pragma once

#include "llama.h"

struct common_params_sampling;

// What a drafter needs in order to guess the next draws of a sampler chain.
struct dspark_draw {
    uint32_t seed     = 0;
    int64_t  position = 0;  // of the next token

    float   temperature = 0.0f;
    int32_t top_k       = 0;
    float   top_p       = 1.0f;
    float   min_p       = 0.0f;
};

llama_sampler * dspark_sampler_init_top_p(const common_params_sampling & params);
llama_sampler * dspark_sampler_init_dist(const common_params_sampling & params);

// Greedy, if the chain does not end in our `dist`.
dspark_draw dspark_sampler_next_draw(const llama_sampler * chain);

// llama_sampler_get_seed(), for chains that may end in our `dist`.
uint32_t dspark_sampler_seed(const llama_sampler * chain);

// Keeps the fewest tokens whose probabilities add up to `p`, in no particular order.
void dspark_keep_top_p(llama_token_data_array * tokens, float p);
