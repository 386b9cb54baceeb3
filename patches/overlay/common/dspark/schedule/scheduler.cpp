#include "scheduler.h"

#include <algorithm>
#include <cmath>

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
constexpr double JUMP_PER_REPLY = 0.15;
constexpr double PROBE_SHARE    = 0.01;   // of the time, that probes may waste while drafting does not pay
constexpr int    MAX_REST       = 18;     // tokens; two probes and their scores then fit in 48
constexpr int    HOPELESS_REST  = 4096;   // tokens at most, where not even a good draft would pay
constexpr double GOOD_CHANCE    = 0.88;   // of each token of a good draft
constexpr double CLEAR_GAIN     = 1.1;
constexpr double GOOD_MATCH     = 1.0;    // tokens gained by lookup, above which a probe waits
constexpr size_t RECENT_DRAFTS  = 8;
constexpr size_t RECENT_TOKENS  = 24;

// A wrong cost is corrected only if its length is run, so a few rounds try what is unlikely to be best.
double optimism_in(unsigned round) {
    double optimism = OPTIMISM;
    for (unsigned period = 2; period <= BOLDEST && round % period == 0; period *= 2) {
        optimism += BOLDER;
    }
    return optimism;
}

// Two sources seldom make the same mistake.
void note_agreement(round_offer & offer) {
    token_proposal & model  = offer.proposals[FROM_MODEL];
    token_proposal & lookup = offer.proposals[FROM_LOOKUP];
    for (size_t i = 0; i < std::min(model.tokens.size(), lookup.tokens.size()); ++i) {
        if (model.tokens[i] != lookup.tokens[i]) {
            model.evidence[i].agreement  = lookup.evidence[i].confidence > 0.0f ? -1.0f : 0.0f;
            lookup.evidence[i].agreement = model.evidence[i].confidence > 0.0f ? -1.0f : 0.0f;
            return;
        }
        model.evidence[i].agreement = lookup.evidence[i].agreement = 1.0f;
    }
}

}  // namespace

round_scheduler::round_scheduler(int max_length, pass_kind pass) :
    max_length(std::min(max_length, MAX_DRAFT_LENGTH)),
    pass(pass),
    allowance(BOLD_RESERVE) {}

void round_scheduler::begin(int seq) {
    for (track & t : sequences[seq].tracks) {
        t.ease.blur(JUMP_PER_REPLY);
        t.is_open = false;
    }
}

void round_scheduler::score(int seq, int32_t token) {
    sequence & s = sequences[seq];
    s.n_rested++;
    for (int origin = 0; origin < N_ORIGINS; ++origin) {
        track & t = s.tracks[origin];
        t.ease.blur(JUMP_PER_TOKEN);
        if (!t.is_open) {
            continue;
        }
        chance_calibration & calibration = calibrations[origin][t.is_sampled];
        const token_evidence evidence    = t.latest.evidence[t.n_right];
        const bool           was_right   = t.latest.tokens[t.n_right] == token;
        const double         chance      = t.ease.observe(calibration.logit(t.n_right, evidence), was_right);
        calibration.observe(t.n_right, evidence, chance, was_right);

        t.n_right += was_right;
        t.is_open = was_right && t.n_right < t.latest.tokens.size();
    }
}

std::vector<double> round_scheduler::logits_of(const round_offer & offer, proposal_origin origin) const {
    std::vector<double> logits;
    for (const token_evidence & evidence : offer.proposals[origin].evidence) {
        logits.push_back(calibrations[origin][offer.is_sampled].logit(logits.size(), evidence));
    }
    return logits;
}

round_scheduler::curves round_scheduler::expected(const round_offers & offers, proposal_origin origin) const {
    curves tokens;
    for (const round_offer & offer : offers) {
        tokens.push_back(sequences.at(offer.seq).tracks[origin].ease.expected(logits_of(offer, origin)));
    }
    return tokens;
}

// How the model's drafts might turn out: the next pass is like a recent one, and any after it are typical. None if the
// model is yet to run.
std::vector<round_scheduler::curves> round_scheduler::imagine_drafts(const round_offers & offers) const {
    size_t n_drafts = 0;
    for (const round_offer & offer : offers) {
        if (recent_passes[offer.is_sampled].empty()) {
            return {};
        }
        n_drafts = std::max(n_drafts, recent_passes[offer.is_sampled].size());
    }

    std::vector<curves> drafts(n_drafts);
    for (size_t i = 0; i < offers.size(); ++i) {
        const auto &               recent      = recent_passes[offers[i].is_sampled];
        const chance_calibration & calibration = calibrations[FROM_MODEL][offers[i].is_sampled];
        const text_ease &          ease        = sequences.at(offers[i].seq).tracks[FROM_MODEL].ease;
        const std::vector<double>  drafted     = logits_of(offers[i], FROM_MODEL);

        std::vector<double> firsts;
        for (const auto & evidence : recent) {
            firsts.push_back(calibration.logit(drafted.size(), evidence.front()));
        }
        const double typical = ease.typical(firsts);

        for (size_t draft = 0; draft < n_drafts; ++draft) {
            std::vector<double> logits = drafted;
            for (const token_evidence & evidence : recent[(draft + i) % recent.size()]) {
                logits.push_back(calibration.logit(logits.size(), evidence));
            }
            if (pass == pass_kind::ONE_TOKEN) {
                logits.resize(max_length, typical);
            }
            drafts[draft].push_back(ease.expected(logits));
        }
    }
    return drafts;
}

// Each request takes the better of its two proposals.
round_scheduler::outcome round_scheduler::best_round(const curves & model, int n_drafted, const curves & lookup) const {
    outcome best;
    double  shorter = 0.0;
    for (int length = 1; length <= max_length; ++length) {
        double accepted = 0.0;
        for (size_t i = 0; i < model.size(); ++i) {
            accepted += std::max(model[i][std::min(length, n_drafted)], lookup[i][length]);
        }
        const outcome round = { length, 1.0 + accepted / load.n_requests, prices.step[length] };
        if (accepted > shorter && worth(round) > worth(best)) {
            best = round;
        }
        shorter = accepted;
    }
    return best;
}

// The mean round if the model runs once more, with the time of the passes that are still to come.
round_scheduler::outcome round_scheduler::outlook(const std::vector<curves> & drafts,
                                                  const curves &              lookup,
                                                  int                         n_passes_done) const {
    const bool is_stepwise = pass == pass_kind::ONE_TOKEN;

    outcome mean = { 0, 0.0, 0.0 };
    for (const curves & draft : drafts) {
        outcome best;
        for (int n_more = 1; n_more <= (is_stepwise ? max_length - n_passes_done : 1); ++n_more) {
            outcome round = best_round(draft, is_stepwise ? n_passes_done + n_more : max_length, lookup);
            round.time += n_more * prices.pass;
            best = n_more == 1 || worth(round) > worth(best) ? round : best;
        }
        mean.tokens += best.tokens / drafts.size();
        mean.time += best.time / drafts.size();
    }
    return mean;
}

// The best lengths depend on the speed, and the speed on them (Dinkelbach's method). Lookup is left out, as time that
// is saved now cannot be spent on more matches.
void round_scheduler::set_prices(double optimism, size_t n_offers) {
    prices = costs.prices(load, optimism);
    speed  = 1.0;
    for (int i = 0; i < 3 && !fresh_drafts.empty(); ++i) {
        const outcome mean = outlook(fresh_drafts, curves(n_offers), 0);
        speed              = std::max(1.0, mean.tokens / mean.time);
    }
}

void round_scheduler::open(step_load now, const round_offers & offers) {
    for (const round_offer & offer : offers) {
        sequences.try_emplace(offer.seq);
    }
    load         = now;
    fresh_drafts = imagine_drafts(offers);
    n_rounds++;
    set_prices(allowance > 0.0 ? optimism_in(n_rounds) : OPTIMISM, offers.size());
    is_plain_due = n_rounds % PLAIN_PERIOD == PLAIN_PERIOD - 1 && speed < SURE_GAIN && !costs.knows_plain_step(load);
}

// Takes what a bold round is expected to waste out of the allowance.
void round_scheduler::settle(outcome round, const curves & model, const curves & lookup) {
    if (allowance > 0.0 && optimism_in(n_rounds) > OPTIMISM) {
        set_prices(OPTIMISM, model.size());
        round.time = prices.step[round.length];
        allowance -= (worth(best_round(model, max_length, lookup)) - worth(round)) / speed;
    }
    allowance = std::min(allowance + BOLD_SHARE * round.time, BOLD_RESERVE);
}

bool round_scheduler::would_a_good_draft_pay() const {
    double tokens = 1.0;
    for (int length = 1; length <= max_length; ++length) {
        tokens += std::pow(GOOD_CHANCE, length);
        if (tokens > CLEAR_GAIN * (prices.step[length] + prices.pass * (pass == pass_kind::ONE_TOKEN ? length : 1))) {
            return true;
        }
    }
    return false;
}

// A probe is a draft that is made to be scored. Each token that it gets right halves the rest after it, unless it is
// the machine that keeps drafting from paying. Then the rest grows until few replies need catching up on.
bool round_scheduler::is_probe_due(const round_offers & offers) const {
    const double probe      = prices.pass + prices.second * catch_up_seconds;
    const double thrifty    = std::min<double>(HOPELESS_REST, probe / PROBE_SHARE);
    const double eager      = std::min<double>(MAX_REST, prices.pass / PROBE_SHARE);
    const bool   is_hopeful = would_a_good_draft_pay();
    size_t       n_ready    = 0;
    for (const round_offer & offer : offers) {
        const sequence & s    = sequences.at(offer.seq);
        const track &    t    = s.tracks[FROM_MODEL];
        const double     rest = t.n_right == t.latest.tokens.size() ? 0.0 : eager / (1 << t.n_right);
        n_ready += !t.is_open && s.n_rested >= (is_hopeful ? rest : thrifty);
    }
    return 2 * n_ready > offers.size();
}

bool round_scheduler::wants_pass(round_offers & offers, int n_passes_done) {
    const int most_passes = pass == pass_kind::ONE_TOKEN ? max_length : pass == pass_kind::WHOLE_DRAFT;
    if (n_passes_done >= most_passes || max_length == 0 || is_plain_due) {
        return false;
    }
    std::for_each(offers.begin(), offers.end(), note_agreement);

    const std::vector<curves> drafts = n_passes_done == 0 ? fresh_drafts : imagine_drafts(offers);
    if (drafts.empty()) {
        return n_passes_done == 0;
    }
    const curves lookup   = expected(offers, FROM_LOOKUP);
    const double stopping = worth(best_round(expected(offers, FROM_MODEL), max_length, lookup));
    if (worth(outlook(drafts, lookup, n_passes_done)) > stopping) {
        return true;
    }
    return n_passes_done == 0 && stopping < worth({}) + GOOD_MATCH && is_probe_due(offers);
}

int round_scheduler::choose(round_offers & offers) {
    std::for_each(offers.begin(), offers.end(), note_agreement);
    const curves  model  = expected(offers, FROM_MODEL);
    const curves  lookup = expected(offers, FROM_LOOKUP);
    const outcome round  = is_plain_due ? outcome() : best_round(model, max_length, lookup);
    const int     length = round.length;
    settle(round, model, lookup);

    for (size_t i = 0; i < offers.size(); ++i) {
        round_offer & offer = offers[i];
        sequence &    s     = sequences[offer.seq];
        offer.chosen        = lookup[i][length] > model[i][length] ? FROM_LOOKUP : FROM_MODEL;

        for (int origin = 0; origin < N_ORIGINS; ++origin) {
            if (!offer.proposals[origin].tokens.empty()) {
                track & t = s.tracks[origin];
                t         = { t.ease, offer.proposals[origin], 0, true, offer.is_sampled };
            }
        }

        const std::vector<token_evidence> & drafted = offer.proposals[FROM_MODEL].evidence;
        if (drafted.empty()) {
            continue;
        }
        s.n_rested    = 0;
        auto & recent = recent_passes[offer.is_sampled];
        if (pass == pass_kind::ONE_TOKEN) {
            for (const token_evidence & evidence : drafted) {
                recent.push_back({ evidence });
            }
        } else {
            recent.push_back(drafted);
        }
        while (recent.size() > (pass == pass_kind::ONE_TOKEN ? RECENT_TOKENS : RECENT_DRAFTS)) {
            recent.pop_front();
        }
    }
    return length;
}

}  // namespace dspark
