// Joins the guesses of several sources into one proposal: a forced key, say, and then a drafted or copied value.
#pragma once

#include "dspark/schedule/scheduler.h"
#include "text/spelling.h"

#include <functional>

namespace dspark {

// What can be known of a reply's next tokens without a model. Each function is given the tokens proposed so far.
struct free_sources {
    std::array<std::function<token_guesses(const token_list &, int n_tokens)>, N_ORIGINS> guess;  // any may be empty

    std::function<bool(const token_list &, int32_t)> allows;  // if empty, all tokens are allowed
    std::function<bool(int32_t)>                     is_end;  // if empty, a proposal goes on past the reply's end
};

// Writes one request's offer in one round. At each place it takes the guess that the scheduler thinks likeliest.
class proposal_joiner {
  public:
    // With `is_thrifty`, free guesses stop where the target is unlikely to get that far.
    proposal_joiner(const round_scheduler & scheduler,
                    round_offer &           offer,
                    free_sources            sources,
                    int                     longest,
                    bool                    is_thrifty);

    // Appends free guesses, and sets the offer's `n_sure`.
    void fill();

    bool has_room_at(int position) const;

    token_list tokens_before(int position) const;

    // Adds the model's guess, at the proposal's end or before it. If that changes the token, the later places go.
    void weigh(int position, const token_guess & guess);

    int n_sure() const { return offer->n_sure; }

  private:
    // A source's latest answer, which holds for as long as the proposal follows it.
    struct answer {
        token_list    after;
        token_guesses guesses;

        const token_guess * next(const token_list & proposed) const;
    };

    proposal_place free_place(int position);
    double         take_likeliest(int position, proposal_place & place) const;

    const round_scheduler *       scheduler;
    round_offer *                 offer;
    free_sources                  sources;
    int                           longest;
    bool                          is_thrifty;
    int                           n_weighed = 0;
    std::array<answer, N_ORIGINS> answers;
};

}  // namespace dspark
