#include "scheduler.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

namespace dspark {

namespace {

constexpr double OPTIMISM       = 0.15;   // standard deviations off each cost
constexpr double BOLDER         = 0.7;    // more of them in every 2nd round, again in every 4th, and so on
constexpr size_t BOLDEST        = 64;     // rounds
constexpr double BOLD_SHARE     = 0.005;  // of the time, that those rounds may be expected to waste
constexpr double BOLD_RESERVE   = 1.0;    // plain steps, that they may waste at once
constexpr double SURE_GAIN      = 2.0;    // a speed that no error in the plain step's cost could explain
constexpr size_t PLAIN_PERIOD   = 8;      // rounds between plain steps, until their cost is known
constexpr double JUMP_PER_TOKEN = 0.004;  // the chance that the text changes in kind
constexpr double COPY_JUMPS     = 4.0;    // times as often, for the other sources
constexpr double JUMP_PER_REPLY = 0.15;
constexpr double PROBE_SHARE    = 0.01;   // of the time, that probes may waste while drafting does not pay
constexpr int    MAX_REST       = 18;     // tokens; two probes and their scores then fit in 48
constexpr int    HOPELESS_REST  = 4096;   // tokens at most, where not even a good draft would pay
constexpr double GOOD_CHANCE    = 0.88;   // of each token of a good draft
constexpr double CLEAR_GAIN     = 1.1;
constexpr double GOOD_MATCH     = 1.0;    // tokens gained without the model, above which a probe waits
constexpr size_t RECENT_DRAFTS  = 8;
constexpr size_t RECENT_TOKENS  = 24;
constexpr size_t MOST_UNLOCKED  = 7;     // free tokens after a model's, that its pass gets credit for
constexpr int    FEW_MISSES     = 10;    // drafts in a row that may be wrong by bad luck
constexpr int    LONGER_REST    = 6;     // times as long at most, after more
constexpr int    LONG_BEHIND    = 32;    // copied tokens, above which reading them is weighed
constexpr double LEAST_FORGONE  = 0.2;   // tokens, in a round without a probe that was due
constexpr double FORGONE_FADING = 0.95;  // with each copied token
constexpr int    RUN_HORIZON    = 128;   // tokens, as far as a copy is planned

// A wrong cost is corrected only if its length is run, so a few rounds try what is unlikely to be best.
double optimism_in(unsigned round) {
    double optimism = OPTIMISM;
    for (unsigned period = 2; period <= BOLDEST && round % period == 0; period *= 2) {
        optimism += BOLDER;
    }
    return optimism;
}

bool has_model_guess(const proposal_place & place) {
    return place.guesses[FROM_MODEL].token != NO_TOKEN;
}

}  // namespace

round_scheduler::round_scheduler(int model_length, pass_kind pass) :
    model_length(std::min(model_length, MAX_MODEL_LENGTH)),
    pass(pass),
    allowance(BOLD_RESERVE) {
    for (int origin = 0; origin < N_ORIGINS; ++origin) {
        calibrations[0].emplace_back(token_origin(origin));
        calibrations[1].emplace_back(token_origin(origin));
    }
}

// A model that has long been wrong everywhere is less likely to be saved by a change in the text.
int round_scheduler::rest_factor() const {
    return std::max(1, n_misses - FEW_MISSES);
}

void round_scheduler::blur(sequence & s, double chance) const {
    for (int origin = 0; origin < N_ORIGINS; ++origin) {
        s.eases[origin].blur(origin == FROM_MODEL ? chance / rest_factor() : std::min(1.0, chance * COPY_JUMPS));
    }
}

void round_scheduler::begin(int seq) {
    sequence & s = sequences[seq];
    blur(s, JUMP_PER_REPLY);
    s.latest = s.drafted = {};
    s.n_copied           = 0;
}

// True if the origin had a guess at the track's next place, and that was right.
bool round_scheduler::score_guess(sequence & s, const track & t, token_origin origin, int32_t token) {
    const auto & [guessed, evidence] = t.proposal[t.n_scored].guesses[origin];
    if (guessed == NO_TOKEN) {
        return false;
    }
    chance_calibration & calibration = calibrations[t.is_sampled][origin];
    const double         expected = s.eases[origin].observe(calibration.logit(t.n_scored, evidence), guessed == token);
    calibration.observe(t.n_scored, evidence, expected, guessed == token);
    return guessed == token;
}

void round_scheduler::score(int seq, int32_t token) {
    sequence & s = sequences[seq];
    blur(s, JUMP_PER_TOKEN);
    if (s.drafted.is_open() && score_guess(s, s.drafted, FROM_MODEL, token)) {
        s.n_right++;
        n_misses = 0;
    }
    for (int origin = FROM_MODEL + 1; origin < N_ORIGINS && s.latest.is_open(); ++origin) {
        score_guess(s, s.latest, token_origin(origin), token);
    }
    if (s.latest.is_open() && s.latest.n_scored < s.latest.n_verified &&
        s.latest.proposal[s.latest.n_scored].token() == token) {
        s.n_copied++;
        forgone *= FORGONE_FADING;
    }
    for (track * t : { &s.drafted, &s.latest }) {
        t->n_scored = t->is_open() && t->proposal[t->n_scored].token() == token ? t->n_scored + 1 : t->proposal.size();
    }
}

double round_scheduler::logit(const round_offer & offer, const prospect & guess, int position) const {
    return calibrations[offer.is_sampled][guess.origin].logit(position, guess.evidence);
}

double round_scheduler::chance(const round_offer & offer,
                               token_origin        origin,
                               int                 position,
                               token_evidence      evidence) const {
    return sequences.at(offer.seq).eases[origin].chance(logit(offer, { origin, evidence }, position));
}

// Each token that is right makes it likelier that the text is easy for its source.
void round_scheduler::forecast::add(token_origin origin, const text_ease::by_level & right) {
    survivals[origin]  = eases[origin].suppose_right(right);
    tokens[length + 1] = tokens[length] + std::accumulate(survivals.begin(), survivals.end(), 1.0, std::multiplies<>());
    ++length;
}

round_scheduler::forecast round_scheduler::look_along(const round_offer & offer, int n_places) const {
    forecast ahead = { sequences.at(offer.seq).eases };
    while (ahead.length < std::min(n_places, longest)) {
        const proposal_place & place = offer.proposal[ahead.length];
        const prospect         taken = { place.taken, place.guesses[place.taken].evidence };
        ahead.add(place.taken, text_ease::chances(logit(offer, taken, ahead.length)));
    }
    return ahead;
}

round_scheduler::curves round_scheduler::expected(const round_offers & offers) const {
    curves in_hand;
    for (const round_offer & offer : offers) {
        const forecast ahead = look_along(offer, offer.proposal.size());
        in_hand.push_back({ ahead.tokens, ahead.length });
    }
    return in_hand;
}

// How the model's drafts might turn out: the next pass is like a recent one, and any after it are typical. They follow
// each offer's sure places, unless they are to stand alone. None if the model is yet to run.
std::vector<round_scheduler::curves> round_scheduler::imagine_drafts(const round_offers & offers,
                                                                     int                  n_passes_done,
                                                                     bool                 is_alone) const {
    size_t n_drafts = 0;
    for (const round_offer & offer : offers) {
        if (recent_passes[offer.is_sampled].empty()) {
            return {};
        }
        n_drafts = std::max(n_drafts, recent_passes[offer.is_sampled].size());
    }
    const bool is_stepwise = pass == pass_kind::ONE_TOKEN;

    std::vector<curves> drafts(n_drafts);
    for (size_t i = 0; i < offers.size(); ++i) {
        const auto &   recent = recent_passes[offers[i].is_sampled];
        const forecast sure   = look_along(offers[i], is_alone ? 0 : offers[i].n_sure);

        std::vector<double> firsts;
        for (const prospects & gained : recent) {
            firsts.push_back(logit(offers[i], gained.front(), sure.length));
        }
        const auto typical = text_ease::chances(sequences.at(offers[i].seq).eases[FROM_MODEL].typical(firsts));

        for (size_t draft = 0; draft < n_drafts; ++draft) {
            const prospects & gained = recent[(draft + i) % recent.size()];
            forecast          ahead  = sure;
            // a block starts at the first place, however many are sure
            for (size_t at = is_stepwise ? 0 : sure.length; at < gained.size() && ahead.length < longest; ++at) {
                ahead.add(gained[at].origin, text_ease::chances(logit(offers[i], gained[at], ahead.length)));
            }
            const int n_unpaid = is_stepwise ? std::min(model_length - n_passes_done - 1, longest - ahead.length) : 0;
            for (int n_added = 0; n_added < n_unpaid; ++n_added) {
                ahead.add(FROM_MODEL, typical);
            }
            drafts[draft].push_back({ ahead.tokens, ahead.length, n_unpaid });
        }
    }
    return drafts;
}

// Each request gets the better of its two curves. `n_more_passes` come after the one that `drafted` starts with.
round_scheduler::outcome round_scheduler::best_round(const curves & drafted,
                                                     int            n_more_passes,
                                                     const curves & in_hand) const {
    outcome best;
    double  shorter = 0.0;
    for (int length = 1; length <= longest; ++length) {
        double accepted = 0.0;
        for (size_t i = 0; i < drafted.size(); ++i) {
            const int n_drafted = drafted[i].length - std::max(0, drafted[i].n_unpaid - n_more_passes);
            accepted += std::max(drafted[i].tokens[std::min(length, n_drafted)],
                                 in_hand[i].tokens[std::min(length, in_hand[i].length)]);
        }
        if (accepted <= shorter) {
            break;
        }
        const outcome round = { length, 1.0 + accepted / load.n_requests, prices.step[length] };
        best                = worth(round) > worth(best) ? round : best;
        shorter             = accepted;
    }
    return best;
}

// The mean round if the model runs once more, with the time of the passes that are still to come.
round_scheduler::outcome round_scheduler::outlook(const std::vector<curves> & drafts,
                                                  const curves &              in_hand,
                                                  int                         n_passes_done) const {
    const int most_passes = pass == pass_kind::ONE_TOKEN ? model_length - n_passes_done : 1;

    outcome mean = { 0, 0.0, 0.0 };
    for (const curves & draft : drafts) {
        outcome best;
        for (int n_passes = 1; n_passes <= most_passes; ++n_passes) {
            outcome round = best_round(draft, n_passes - 1, in_hand);
            round.time += n_passes * prices.pass;
            best = n_passes == 1 || worth(round) > worth(best) ? round : best;
        }
        mean.tokens += best.tokens / drafts.size();
        mean.time += best.time / drafts.size();
    }
    return mean;
}

// The best lengths depend on the speed, and the speed on them (Dinkelbach's method). What is in hand is left out, as
// time that is saved now cannot be spent on more matches.
void round_scheduler::set_prices(double optimism, size_t n_offers) {
    prices = costs.prices(load, optimism);
    speed  = 1.0;
    for (int i = 0; i < 3 && !usual_drafts.empty(); ++i) {
        const outcome mean = outlook(usual_drafts, curves(n_offers), 0);
        speed              = std::max(1.0, mean.tokens / mean.time);
    }
}

void round_scheduler::open(step_load now, const round_offers & offers, int most_tokens) {
    load         = now;
    longest      = std::min(most_tokens, MAX_DRAFT_LENGTH);
    usual_drafts = imagine_drafts(offers, 0, true);
    n_rounds++;
    set_prices(allowance > 0.0 ? optimism_in(n_rounds) : OPTIMISM, offers.size());
    is_plain_due = n_rounds % PLAIN_PERIOD == PLAIN_PERIOD - 1 && speed < SURE_GAIN && !costs.knows_plain_step(load) &&
                   worth(best_round(expected(offers), 0, curves(offers.size()))) < worth({}) + GOOD_MATCH;
}

// Takes what a bold round is expected to waste out of the allowance.
void round_scheduler::settle(outcome round, const curves & in_hand) {
    if (allowance > 0.0 && optimism_in(n_rounds) > OPTIMISM) {
        set_prices(OPTIMISM, in_hand.size());
        round.time = prices.step[round.length];
        allowance -= (worth(best_round(in_hand, 0, in_hand)) - worth(round)) / speed;
    }
    allowance = std::min(allowance + BOLD_SHARE * round.time, BOLD_RESERVE);
}

// Free tokens that are not verified now will be offered again, at no risk of wasting their rows on an earlier mistake.
// So this plans the rounds through the whole run of them, and returns the length of the first.
int round_scheduler::spread_over_rounds(const round_offers & offers, const curves & in_hand, int length) const {
    int shortest = 1;

    // the requests' mean chance of getting past each place; a proposal that was cut off goes on as it ended
    std::array<double, RUN_HORIZON + 1> survival = { 1.0 };
    for (size_t i = 0; i < offers.size(); ++i) {
        const auto & [tokens, n_places, n_unpaid] = in_hand[i];
        double reached = 1.0, ratio = 0.0;
        for (int place = 1; place <= (n_places == longest ? RUN_HORIZON : n_places) && reached > 1e-6; ++place) {
            ratio = place <= n_places ? (tokens[place] - tokens[place - 1]) / reached : ratio;
            reached *= ratio;
            survival[place] += reached / load.n_requests;
            shortest = place <= n_places && has_model_guess(offers[i].proposal[place - 1]) ? std::max(shortest, place) :
                                                                                             shortest;
        }
    }
    if (shortest >= length) {
        return length;
    }

    // what the rounds from each place on gain over the usual speed, weighted by the chance of getting there
    std::array<double, RUN_HORIZON + 2> gain = {};

    int first_length = length;
    for (int start = RUN_HORIZON - 1; start >= 0; --start) {
        double tokens = survival[start];
        gain[start]   = start == 0 ? -INFINITY : 0.0;
        for (int n = 1; n <= (start == 0 ? length : std::min(longest, RUN_HORIZON - start)) && tokens > 0.0; ++n) {
            tokens += survival[start + n];
            const double total = tokens - survival[start] * speed * prices.step[n] + gain[start + n + 1];
            if (total > gain[start] && (start > 0 || n >= shortest)) {
                gain[start]  = total;
                first_length = n;
            }
        }
    }
    return first_length;
}

bool round_scheduler::would_a_good_draft_pay() const {
    double tokens = 1.0;
    for (int length = 1; length <= model_length; ++length) {
        tokens += std::pow(GOOD_CHANCE, length);
        if (tokens > CLEAR_GAIN * (prices.step[length] + prices.pass * (pass == pass_kind::ONE_TOKEN ? length : 1))) {
            return true;
        }
    }
    return false;
}

// A probe is a draft that is made to be scored. Each token that it gets right halves the rest after it, and a long run
// of wrong ones draws it out. If it is the machine that keeps drafting from paying, the rest grows until few replies
// need catching up on.
bool round_scheduler::is_probe_due(const round_offers & offers) const {
    const double probe      = prices.pass + prices.second * catch_up_seconds;
    const double thrifty    = std::min<double>(HOPELESS_REST, probe / PROBE_SHARE);
    const double eager      = std::min<double>(MAX_REST, prices.pass / PROBE_SHARE) * rest_factor();
    const bool   is_hopeful = would_a_good_draft_pay();
    size_t       n_ready    = 0;
    for (const round_offer & offer : offers) {
        const sequence & s    = sequences.at(offer.seq);
        const double     rest = s.n_right == s.n_drafted ? 0.0 : eager / (1 << s.n_right);
        n_ready += !s.drafted.is_open() && s.n_rested >= (is_hopeful ? rest : thrifty);
    }
    return 2 * n_ready > offers.size();
}

void round_scheduler::record_catch_up(const round_offers & offers, double seconds) {
    catch_up_seconds = seconds;
    if (const int n_copied = count_copied(offers); n_copied > LONG_BEHIND) {
        reading_share += 0.5 * (seconds * prices.second / prices.pass / n_copied - reading_share);
    }
}

int round_scheduler::count_copied(const round_offers & offers) const {
    int n_copied = 0;
    for (const round_offer & offer : offers) {
        n_copied += sequences.at(offer.seq).n_copied;
    }
    return n_copied;
}

// After a long copy the model has much to read, which is wasted if the copy goes on or the reply ends. So it waits until
// doing without it has cost about half as much.
bool round_scheduler::is_catching_up_due(const round_offers & offers, double gain) {
    const int n_copied = count_copied(offers);
    forgone += std::max(gain, LEAST_FORGONE);
    return n_copied <= LONG_BEHIND || forgone >= 0.5 * speed * prices.pass * reading_share * n_copied;
}

bool round_scheduler::wants_pass(const round_offers & offers, int n_passes_done) {
    const int most_passes = pass == pass_kind::ONE_TOKEN ? model_length : pass == pass_kind::WHOLE_DRAFT;
    if (n_passes_done >= most_passes || model_length == 0 || is_plain_due) {
        return false;
    }
    const curves in_hand  = expected(offers);
    const double stopping = worth(best_round(in_hand, 0, in_hand));
    const bool   is_idle  = n_passes_done == 0 && stopping < worth({}) + GOOD_MATCH;

    const bool is_any_sure =
        std::any_of(offers.begin(), offers.end(), [](const auto & offer) { return offer.n_sure > 0; });

    std::vector<curves>         imagined;
    const std::vector<curves> & drafts =
        is_any_sure ? imagined = imagine_drafts(offers, n_passes_done, false) : usual_drafts;
    if (drafts.empty()) {
        return is_idle;
    }
    const double gain = worth(outlook(drafts, in_hand, n_passes_done)) - stopping;
    if (gain <= 0.0 && !(is_idle && is_probe_due(offers))) {
        return false;
    }
    return n_passes_done > 0 || is_catching_up_due(offers, gain);
}

// A pass of one token also gains the sure ones after it, if no other source could have got there.
void round_scheduler::remember_passes(const round_offer & offer) {
    const bool is_stepwise = pass == pass_kind::ONE_TOKEN;
    auto &     recent      = recent_passes[offer.is_sampled];

    bool has_begun = false, is_unlocked = false;
    for (int position = 0; position < offer.n_sure; ++position) {
        const proposal_place & place = offer.proposal[position];
        if (has_model_guess(place)) {
            if (is_stepwise || !std::exchange(has_begun, true)) {
                recent.emplace_back();
            }
            recent.back().push_back({ FROM_MODEL, place.guesses[FROM_MODEL].evidence });
            is_unlocked = place.taken == FROM_MODEL && place.guesses[FROM_MODEL].evidence.agreement <= 0.0f;
        } else if (is_stepwise && is_unlocked && recent.back().size() <= MOST_UNLOCKED) {
            recent.back().push_back({ place.taken, place.guesses[place.taken].evidence });
        }
    }
    while (recent.size() > (is_stepwise ? RECENT_TOKENS : RECENT_DRAFTS)) {
        recent.pop_front();
    }
}

int round_scheduler::choose(const round_offers & offers) {
    const curves  in_hand = expected(offers);
    const outcome round   = is_plain_due ? outcome() : best_round(in_hand, 0, in_hand);
    const int     length  = round.length > 1 ? spread_over_rounds(offers, in_hand, round.length) : round.length;
    settle(round, in_hand);

    for (const round_offer & offer : offers) {
        sequence & s = sequences[offer.seq];
        s.latest     = { offer.proposal, 0, static_cast<size_t>(length), offer.is_sampled };
        s.n_rested++;

        const auto last = std::find_if(offer.proposal.rbegin(), offer.proposal.rend(), has_model_guess).base();
        if (last != offer.proposal.begin()) {
            s.drafted = {
                { offer.proposal.begin(), last },
                0, offer.is_sampled
            };
            s.n_drafted = std::count_if(offer.proposal.begin(), last, has_model_guess);
            s.n_right   = 0;
            s.n_rested  = 1;
            n_misses    = std::min(n_misses + 1, FEW_MISSES + LONGER_REST);
            s.n_copied  = 0;
            forgone     = 0.0;
            remember_passes(offer);
        }
    }
    return length;
}

}  // namespace dspark
