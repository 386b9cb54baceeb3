#include "joiner.h"

#include <algorithm>

namespace dspark {

namespace {

constexpr double SURE_CHANCE  = 0.84;  // of a token that a pass of the model would seldom improve on
constexpr double LEAST_CHANCE = 0.01;  // of the target reaching a token

// Two sources seldom make the same mistake.
void note_agreement(proposal_place & place) {
    for (token_guess & guess : place.guesses) {
        bool is_backed = false, is_doubted = false;
        for (const token_guess & other : place.guesses) {
            if (&other != &guess && other.token != NO_TOKEN) {
                is_backed |= other.token == guess.token;
                is_doubted |= other.token != guess.token && other.evidence.confidence > 0.0f;
            }
        }
        guess.evidence.agreement = static_cast<float>(is_backed) - is_doubted;
    }
}

}  // namespace

proposal_joiner::proposal_joiner(const round_scheduler & scheduler,
                                 round_offer &           offer,
                                 free_sources            sources,
                                 int                     longest,
                                 bool                    is_thrifty) :
    scheduler(&scheduler),
    offer(&offer),
    sources(std::move(sources)),
    longest(longest),
    is_thrifty(is_thrifty) {}

const token_guess * proposal_joiner::answer::next(const token_list & proposed) const {
    if (proposed.size() < after.size() || proposed.size() - after.size() >= guesses.size() ||
        !std::equal(after.begin(), after.end(), proposed.begin())) {
        return nullptr;
    }
    const bool was_followed = std::equal(proposed.begin() + after.size(), proposed.end(), guesses.begin(),
                                         [](int32_t token, const token_guess & guess) { return token == guess.token; });
    return was_followed ? &guesses[proposed.size() - after.size()] : nullptr;
}

token_list proposal_joiner::tokens_before(int position) const {
    token_list tokens(position);
    std::transform(offer->proposal.begin(), offer->proposal.begin() + position, tokens.begin(),
                   [](const proposal_place & place) { return place.token(); });
    return tokens;
}

bool proposal_joiner::has_room_at(int position) const {
    return position < longest && position <= static_cast<int>(offer->proposal.size()) &&
           !(position > 0 && sources.is_end && sources.is_end(offer->proposal[position - 1].token()));
}

proposal_place proposal_joiner::free_place(int position) {
    const token_list proposed = tokens_before(position);

    proposal_place place;
    for (int origin = 0; origin < N_ORIGINS; ++origin) {
        if (sources.guess[origin] && !answers[origin].next(proposed)) {
            answers[origin] = { proposed, sources.guess[origin](proposed, longest - position) };
        }
        const token_guess * guess = answers[origin].next(proposed);
        if (guess && (!sources.allows || sources.allows(proposed, guess->token))) {
            place.guesses[origin] = *guess;
        }
    }
    return place;
}

// Returns its chance, or 0 if nobody has a guess.
double proposal_joiner::take_likeliest(int position, proposal_place & place) const {
    note_agreement(place);
    double best = 0.0;
    for (int origin = 0; origin < N_ORIGINS; ++origin) {
        const token_guess & guess = place.guesses[origin];
        if (guess.token == NO_TOKEN) {
            continue;
        }
        const double chance = scheduler->chance(*offer, token_origin(origin), position, guess.evidence);
        if (chance > best) {
            best        = chance;
            place.taken = token_origin(origin);
        }
    }
    return best;
}

void proposal_joiner::weigh(int position, const token_guess & guess) {
    token_proposal & proposal = offer->proposal;
    if (position == static_cast<int>(proposal.size())) {
        proposal.push_back(free_place(position));
    }
    const int32_t before                   = proposal[position].token();
    proposal[position].guesses[FROM_MODEL] = guess;
    take_likeliest(position, proposal[position]);
    if (proposal[position].token() != before) {
        proposal.resize(position + 1);
    }
    n_weighed = position + 1;
}

void proposal_joiner::fill() {
    token_proposal & proposal = offer->proposal;

    offer->n_sure  = n_weighed;
    double reached = 1.0;
    for (int position = 0; has_room_at(position); ++position) {
        if (position == static_cast<int>(proposal.size())) {
            const proposal_place place = is_thrifty && reached < LEAST_CHANCE ? proposal_place() : free_place(position);
            proposal.push_back(place);
        }
        const double chance = take_likeliest(position, proposal[position]);
        if (chance == 0.0) {
            proposal.pop_back();
            return;
        }
        offer->n_sure += position == offer->n_sure && chance >= SURE_CHANCE;
        reached *= chance;
    }
}

}  // namespace dspark
