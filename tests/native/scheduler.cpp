// The scheduler and lookup on a simulated clock, behind a C interface. See tests/support/simulation.py.
#include "dspark/schedule/scheduler.h"

#include "dspark/draft/lookup.h"

#include <algorithm>
#include <sstream>

constexpr int LONGEST = 7;

struct session {
    dspark::pass_kind       pass;
    dspark::round_scheduler scheduler;
    std::string             text;
};

// Arrays go by request, then by the token that comes next, then by position in the draft.
struct scenario {
    int n_requests, n_prompt, n_tokens, n_padded, depth, has_lookup;
    int fixed_length;  // or -1 for the scheduler's choice

    const int32_t * text;
    const int32_t * drafted;
    const float *   confidences;
    const float *   margins;
    const double *  seconds;  // by the first request's token: the steps of 1 to 8, then a pass
    const double *  jitter;   // by round, for the step and the passes

    double catch_up;          // the seconds that the model takes to read a token that was written without it
};

struct round_log {
    double start, length, n_passes, is_lookup, n_made, seconds;
};

static void run_pass(const session &          s,
                     const scenario &         c,
                     const std::vector<int> & next,
                     dspark::round_offers &   offers) {
    for (dspark::round_offer & offer : offers) {
        dspark::token_proposal & proposal = offer.proposals[dspark::FROM_MODEL];
        do {
            const size_t at = (offer.seq * c.n_padded + next[offer.seq]) * LONGEST + proposal.tokens.size();
            proposal.tokens.push_back(c.drafted[at]);
            proposal.evidence.push_back({ c.confidences[at], c.margins[at] });
        } while (s.pass == dspark::pass_kind::WHOLE_DRAFT && proposal.tokens.size() < LONGEST);
    }
}

extern "C" {

session * create(int pass) {
    return new session{ dspark::pass_kind(pass), dspark::round_scheduler(LONGEST, dspark::pass_kind(pass)), "" };
}

void destroy(session * s) {
    delete s;
}

// One reply for each request, until the first of them ends. Returns the number of rounds.
int reply(session * s, const scenario * scene, round_log * log) {
    const scenario &        c       = *scene;
    const dspark::step_load load    = { c.n_requests, c.depth };
    const bool              is_auto = c.fixed_length < 0;
    const int               n_fixed = s->pass == dspark::pass_kind::ONE_TOKEN ? c.fixed_length : c.fixed_length > 0;
    std::vector<int>        next(c.n_requests, c.n_prompt);
    std::vector<dspark::context_lookup> lookups(c.n_requests);
    for (int seq = 0; seq < c.n_requests; ++seq) {
        s->scheduler.begin(seq);
    }

    int n_rounds = 0;
    int read_to  = c.n_prompt;
    for (; *std::max_element(next.begin(), next.end()) < c.n_tokens; ++n_rounds) {
        const double * seconds = c.seconds + next[0] * (LONGEST + 2);
        const double * jitter  = c.jitter + n_rounds * 2;

        dspark::round_offers offers(c.n_requests);
        for (int seq = 0; seq < c.n_requests; ++seq) {
            offers[seq].seq = seq;
            if (c.has_lookup && is_auto) {
                const int32_t * text = c.text + seq * c.n_padded;
                offers[seq].proposals[dspark::FROM_LOOKUP] =
                    lookups[seq].propose({ text, text + next[seq] - 1 }, text[next[seq] - 1], LONGEST);
            }
        }
        if (is_auto) {
            s->scheduler.open(load, offers);
        }
        int    n_passes    = 0;
        double catching_up = 0.0;
        for (; is_auto ? s->scheduler.wants_pass(offers, n_passes) : n_passes < n_fixed; ++n_passes) {
            if (n_passes == 0) {
                catching_up = c.catch_up * std::max(0, next[0] - read_to);
                read_to     = next[0] + LONGEST + 1;
                s->scheduler.record_catch_up(catching_up);
            }
            run_pass(*s, c, next, offers);
            s->scheduler.costs.record_pass(load, seconds[LONGEST + 1] * jitter[1]);
        }
        const int length = is_auto ? s->scheduler.choose(offers) : c.fixed_length;
        s->scheduler.costs.record_step(load, length, seconds[length] * jitter[0]);

        log[n_rounds] = { double(next[0] - c.n_prompt),
                          double(length),
                          double(n_passes),
                          double(offers[0].chosen == dspark::FROM_LOOKUP),
                          0.0,
                          seconds[length] + n_passes * seconds[LONGEST + 1] + catching_up };
        for (const dspark::round_offer & offer : offers) {
            const std::vector<int32_t> & tokens = offer.proposals[offer.chosen].tokens;
            for (int i = 0, is_accepted = true; is_accepted; ++i) {
                const int32_t token = c.text[offer.seq * c.n_padded + next[offer.seq]++];
                is_accepted         = i < std::min<int>(length, tokens.size()) && tokens[i] == token;
                log[n_rounds].n_made += 1.0 / c.n_requests;
                if (is_auto) {
                    s->scheduler.score(offer.seq, token);
                }
            }
        }
    }
    return n_rounds;
}

int look_up(const int32_t * text, int n_tokens, int32_t * found) {
    const auto tokens =
        dspark::context_lookup().propose({ text, text + n_tokens - 1 }, text[n_tokens - 1], LONGEST).tokens;
    return std::copy(tokens.begin(), tokens.end(), found) - found;
}

double step_cost(session * s, int n_requests, int depth, int length) {
    return s->scheduler.costs.prices({ n_requests, depth }, 0.0).step[length];
}

const char * write_costs(session * s) {
    std::ostringstream out;
    s->scheduler.costs.write(out);
    return (s->text = out.str()).c_str();
}

int read_costs(session * s, const char * text) {
    std::istringstream in(text);
    return s->scheduler.costs.read(in);
}
}
