// The scheduler and the sources that need no model, on a simulated clock and behind a C interface. See
// tests/support/simulation.py.
#include "dspark/schedule/scheduler.h"

#include "dspark/draft/joiner.h"
#include "dspark/draft/text/layout.h"
#include "dspark/draft/text/lookup.h"
#include "dspark/draft/text/memory.h"

#include <algorithm>
#include <sstream>

using dspark::token_list;

constexpr std::string_view LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";

constexpr int DRAFTED = 7;
constexpr int N_TIMES = dspark::MAX_DRAFT_LENGTH + 2;

// Each token is three letters and a comma. Neighbouring tokens are not alike. Those above spell what is left over.
struct word_spelling final : dspark::token_spelling {
    static constexpr uint32_t N_WORDS = 52 * 52 * 52, MIX = 86'901, UNMIX = 32477;

    void append_text(int32_t token, std::string & text) const override {
        if (token >= static_cast<int32_t>(N_WORDS)) {
            text += static_cast<char>(token - N_WORDS);
            return;
        }
        uint64_t digits = uint64_t(token) * MIX % N_WORDS;
        for (int i = 0; i < 3; ++i, digits /= 52) {
            text += LETTERS[digits % 52];
        }
        text += ',';
    }

    token_list tokenize(std::string_view text) const override {
        token_list tokens;
        for (size_t at = 0; at < text.size(); ++at) {
            if (text.find(',', at) != at + 3) {
                tokens.push_back(N_WORDS + text[at]);
                continue;
            }
            uint64_t digits = 0;
            for (int i = 2; i >= 0; --i) {
                digits = digits * 52 + LETTERS.find(text[at + i]);
            }
            tokens.push_back(digits * UNMIX % N_WORDS);
            at += 3;
        }
        return tokens;
    }
};

struct byte_spelling final : dspark::token_spelling {
    void append_text(int32_t token, std::string & text) const override { text += static_cast<char>(token); }

    token_list tokenize(std::string_view text) const override {
        const auto * bytes = reinterpret_cast<const uint8_t *>(text.data());
        return { bytes, bytes + text.size() };
    }
};

struct session {
    dspark::pass_kind       pass;
    dspark::round_scheduler scheduler;
    dspark::reply_memory    memory;
    std::string             text;
};

// Arrays go by request, then by the token that comes next, then by position in the draft.
struct scenario {
    int n_requests, n_prompt, n_tokens, n_padded, depth, has_lookup, has_memory;
    int fixed_length;  // or -1 for the scheduler's choice

    const int32_t * text;
    const int32_t * drafted;
    const float *   confidences;
    const float *   margins;
    const double *  seconds;  // by the first request's token: the steps by length, then a pass
    const double *  jitter;   // by round, for the step and the passes

    double catch_up;          // the seconds that the model takes to read a token that was written without it
};

struct round_log {
    double start, length, n_passes, n_free, n_made, seconds;
};

struct request {
    const int32_t *          text;
    int                      next;
    dspark::context_lookup   lookup;
    dspark::remembered_reply written;
};

static dspark::free_sources sources_of(const session & s, const scenario & c, request & r) {
    dspark::free_sources sources;
    if (c.has_lookup && c.fixed_length < 0) {
        r.lookup.follow({ r.text, r.text + r.next - 1 }, r.text[r.next - 1]);
        sources.guess[dspark::FROM_CONTEXT] = [&](const token_list & proposed, int n_tokens) {
            return r.lookup.guess(proposed, n_tokens);
        };
    }
    if (c.has_memory) {
        sources.guess[dspark::FROM_MEMORY] = [&](const token_list & proposed, int n_tokens) {
            return s.memory.guess(r.written, proposed, n_tokens);
        };
    }
    return sources;
}

// A stepwise model that goes on after another source's tokens is as good there as at the end of its own draft.
static void run_pass(const session & s, const scenario & c, int start, dspark::proposal_joiner & joiner) {
    const bool is_stepwise = s.pass == dspark::pass_kind::ONE_TOKEN;
    const int  first       = is_stepwise ? joiner.n_sure() : 0;
    for (int position = first; position < (is_stepwise ? first + 1 : DRAFTED) && joiner.has_room_at(position);
         ++position) {
        const int    row = std::min(position, DRAFTED - 1);
        const size_t at  = (start + position - row) * DRAFTED + row;
        // a wrong guess that nobody recorded is a token which no text has
        joiner.weigh(position, {
                                   c.drafted[at] < 0 ? 140'000 : c.drafted[at], { c.confidences[at], c.margins[at] }
        });
    }
    joiner.fill();
}

extern "C" {

session * create(int pass) {
    return new session{ dspark::pass_kind(pass), dspark::round_scheduler(DRAFTED, dspark::pass_kind(pass)), {}, "" };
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
    const int               longest = std::max(DRAFTED, (dspark::MAX_DRAFT_LENGTH + 1) / c.n_requests - 1);
    const word_spelling     spelling;

    std::vector<request> requests;
    for (int seq = 0; seq < c.n_requests; ++seq) {
        const int32_t * text = c.text + seq * c.n_padded;
        requests.push_back({
            text, c.n_prompt, dspark::context_lookup(spelling), { { text, text + c.n_prompt }, 0 }
        });
        s->scheduler.begin(seq);
    }
    const auto has_ended = [&](const request & r) {
        return r.next >= c.n_tokens;
    };

    int n_rounds = 0;
    int read_to  = c.n_prompt;
    for (; std::none_of(requests.begin(), requests.end(), has_ended); ++n_rounds) {
        const int      start   = requests[0].next;
        const double * seconds = c.seconds + start * N_TIMES;
        const double * jitter  = c.jitter + n_rounds * 2;

        dspark::round_offers                 offers(c.n_requests);
        std::vector<dspark::proposal_joiner> joiners;
        for (int seq = 0; seq < c.n_requests; ++seq) {
            const int room  = std::clamp(c.n_tokens - requests[seq].next - 1, DRAFTED, longest);
            offers[seq].seq = seq;
            joiners.emplace_back(s->scheduler, offers[seq], sources_of(*s, c, requests[seq]), room, true).fill();
        }
        if (is_auto) {
            s->scheduler.open(load, offers, longest);
        }
        int    n_passes    = 0;
        double catching_up = 0.0;
        for (; is_auto ? s->scheduler.wants_pass(offers, n_passes) : n_passes < n_fixed; ++n_passes) {
            if (n_passes == 0) {
                catching_up = c.catch_up * std::max(0, start - read_to);
                read_to     = start + DRAFTED + 1;
                s->scheduler.record_catch_up(offers, catching_up);
            }
            for (int seq = 0; seq < c.n_requests; ++seq) {
                run_pass(*s, c, seq * c.n_padded + requests[seq].next, joiners[seq]);
            }
            s->scheduler.costs.record_pass(load, seconds[N_TIMES - 1] * jitter[1]);
        }
        const int length = is_auto ? s->scheduler.choose(offers) : c.fixed_length;
        s->scheduler.costs.record_step(load, length, seconds[length] * jitter[0]);

        log[n_rounds] = { double(start - c.n_prompt),
                          double(length),
                          double(n_passes),
                          0.0,
                          0.0,
                          seconds[length] + n_passes * seconds[N_TIMES - 1] + catching_up };
        for (const dspark::round_offer & offer : offers) {
            request & r = requests[offer.seq];
            for (int i = 0, is_accepted = true; is_accepted && !(offer.seq == 0 && has_ended(r)); ++i) {
                const int32_t token = r.text[r.next++];
                is_accepted = i < std::min<int>(length, offer.proposal.size()) && offer.proposal[i].token() == token;
                log[n_rounds].n_made += 1.0 / c.n_requests;
                log[n_rounds].n_free += is_accepted && offer.proposal[i].taken != dspark::FROM_MODEL;
                r.written.tokens.push_back(token);
                if (is_auto) {
                    s->scheduler.score(offer.seq, token);
                }
            }
        }
    }
    for (const request & r : requests) {
        if (c.has_memory) {
            s->memory.add(r.written);
        }
    }
    return n_rounds;
}

int look_up(const int32_t * text, int n_tokens, int32_t * found) {
    const word_spelling    spelling;
    dspark::context_lookup lookup(spelling);
    lookup.follow({ text, text + n_tokens - 1 }, text[n_tokens - 1]);
    const dspark::token_guesses guesses = lookup.guess({}, DRAFTED);
    return std::transform(guesses.begin(), guesses.end(), found, [](const auto & guess) { return guess.token; }) -
           found;
}

// Follows the reply in rounds of whole proposals, and marks each byte that lookup did not foresee.
void mark_misses(const char * prompt, const uint8_t * reply, char * is_missed) {
    const byte_spelling    spelling;
    dspark::context_lookup lookup(spelling);
    token_list             text = spelling.tokenize(prompt);
    for (size_t at = 0; reply[at];) {
        lookup.follow({ text.begin(), text.end() - 1 }, text.back());
        const dspark::token_guesses guesses = lookup.guess({}, 64);
        for (size_t i = 0; reply[at] && (i == 0 || (i < guesses.size() && !is_missed[at - 1])); ++i, ++at) {
            is_missed[at] = i >= guesses.size() || guesses[i].token != reply[at];
            text.push_back(reply[at]);
        }
    }
}

const char * space_before(session * s, const char * text, char next) {
    return (s->text = dspark::space_before(text, next).text).c_str();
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
