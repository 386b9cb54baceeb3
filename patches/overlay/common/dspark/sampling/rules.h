// A request's grammar, penalties and biases, followed past the reply's end for the tokens that are being proposed.
#pragma once

#include "llama-cpp.h"
#include "sampler.h"

#include <unordered_map>

struct common_sampler;

namespace dspark {

// One for each reply. It works on copies, so nothing here can change what the target draws.
class draft_rules {
  public:
    using tokens = std::vector<llama_token>;

    draft_rules(common_sampler * sampler, const common_params_sampling & params);

    // The target's sampler has accepted more tokens.
    void begin_round();

    // Each of these is about the token after `proposed`.

    draw_settings draw_after(const tokens & proposed) const;

    // Null if no grammar applies. It lasts until the next call.
    const llama_sampler * grammar_after(const tokens & proposed);

    bool allows(const tokens & proposed, llama_token token);

    // What the target would draw, if its logits were these. No token if the rules leave none of them.
    draw_guess guess(const tokens & proposed, const float * logits, int n_vocab);

    // The same among a few finite candidates, which it uses up.
    draw_guess guess(const tokens & proposed, std::vector<llama_token_data> & candidates);

  private:
    // A copy of a sampler that has accepted some proposed tokens.
    struct follower {
        const llama_sampler * original = nullptr;
        llama_sampler_ptr     copy;
        tokens                accepted;

        llama_sampler * after(const tokens & proposed);
    };

    void keep_allowed(const tokens & proposed, std::vector<llama_token_data> & candidates);
    void add_favoured(std::vector<llama_token_data> & candidates, const float * logits, int n_vocab) const;
    void adjust(const tokens & proposed, std::vector<llama_token_data> & candidates);

    draw_guess guess_adjusted(const tokens & proposed, std::vector<llama_token_data> & candidates);

    common_sampler *                       sampler;
    std::unordered_map<llama_token, float> biases;
    std::vector<llama_token>               favoured;
    std::vector<follower>                  penalties;
    llama_sampler_ptr                      mirror;   // of the target's grammar
    follower                               grammar;  // from the mirror, while that applies
    std::vector<llama_token_data>          gathered;
};

}  // namespace dspark
