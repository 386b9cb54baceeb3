// A request's grammar, penalties and biases, followed past the reply's end for the tokens that are being proposed.
#pragma once

#include "llama-cpp.h"
#include "sampler.h"

#include <unordered_map>

struct common_sampler;

namespace dspark {

// A weak draft is less sure of its best token than the target is, so a full penalty turns it away too often. This counts
// whether full or half penalties foresee more tokens.
struct penalty_record {
    int full_lead = 0;
};

// One for each reply. It works on copies, so nothing here can change what the target draws.
class draft_rules {
  public:
    using tokens = std::vector<llama_token>;

    draft_rules(common_sampler * sampler, const common_params_sampling & params, penalty_record & record);

    // The target has drawn this token. All of a round's come before the next begins.
    void note(llama_token token);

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

    // A place where the two strengths gave different guesses.
    struct trial {
        tokens      after;
        llama_token by_full, by_half;
    };

    void keep_allowed(const tokens & proposed, std::vector<llama_token_data> & candidates);
    void add_favoured(std::vector<llama_token_data> & candidates, const float * logits, int n_vocab) const;
    void add_biases(std::vector<llama_token_data> & candidates) const;
    void penalise(const tokens & proposed, std::vector<llama_token_data> & candidates);

    draw_guess guess_biased(const tokens & proposed, std::vector<llama_token_data> & candidates);
    draw_guess guess_adjusted(const tokens & proposed, std::vector<llama_token_data> & candidates);

    common_sampler *                       sampler;
    penalty_record &                       record;
    std::vector<trial>                     trials;
    tokens                                 drawn;  // since the round began
    std::unordered_map<llama_token, float> biases;
    std::vector<llama_token>               favoured;
    std::vector<follower>                  penalties;
    llama_sampler_ptr                      mirror;   // of the target's grammar
    follower                               grammar;  // from the mirror, while that applies
    std::vector<llama_token_data>          gathered;
};

}  // namespace dspark
