#include "grammar-sampler.h"

#include "automaton.h"
#include "llama-grammar.h"
#include "llama-vocab.h"
#include "unicode-data.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string_view>

namespace dspark {

namespace {

constexpr auto DEAD = grammar_automaton::DEAD;

// A place in the grammar, perhaps within a character.
struct grammar_place {
    grammar_automaton::state_id state = DEAD;

    uint32_t bits = 0, n_missing = 0, n_bytes = 0;
};

struct grammar_triggers {
    std::vector<llama_token>                   tokens;
    std::vector<std::string>                   words;
    std::vector<llama_grammar_trigger_pattern> patterns;

    // Words come escaped as patterns. As words, they are looked for in the newest text alone.
    void add(const std::string & pattern) {
        constexpr std::string_view SPECIAL = R"(.^$|()*+?[]{}\)";

        std::string word;
        for (size_t at = 0; at < pattern.size(); at++) {
            const bool is_escaped = pattern[at] == '\\';
            at += is_escaped;
            if (is_escaped != (SPECIAL.find(pattern[at]) != SPECIAL.npos)) {
                patterns.push_back({ pattern, std::regex(pattern) });
                return;
            }
            word += pattern[at];
        }
        words.push_back(word);
    }

    size_t find(const std::string & text, size_t n_old, bool with_patterns) const {
        size_t start = std::string::npos;
        for (const std::string & word : words) {
            start = std::min(start, text.find(word, n_old - std::min(n_old, word.size())));
        }
        for (size_t i = 0; with_patterns && i < patterns.size(); i++) {
            start = std::min(start, patterns[i].find(text));
        }
        return start;
    }
};

// Copies share the automaton, which only ever learns more.
class grammar_sampler {
  public:
    grammar_sampler(const llama_vocab * vocab, gbnf grammar, std::shared_ptr<const grammar_triggers> triggers) :
        vocab(vocab),
        automaton(std::make_shared<grammar_automaton>(std::make_shared<const gbnf>(std::move(grammar)))),
        triggers(std::move(triggers)) {
        reset();
    }

    void reset() {
        automaton->renew_budget();
        place      = { automaton->start() };
        is_waiting = triggers != nullptr;
        waiting_text.clear();
        waiting_tokens.clear();
    }

    void apply(llama_token_data_array & candidates) {
        if (is_waiting) {
            return;
        }
        begin_token();
        bool is_any_allowed = false;
        for (size_t i = 0; i < candidates.size; i++) {
            if (allows(candidates.data[i].id)) {
                is_any_allowed = true;
            } else {
                candidates.data[i].logit = -INFINITY;
            }
        }
        if (!is_any_allowed && candidates.size == vocab->n_tokens()) {
            throw std::invalid_argument("The grammar has come to a place where it allows no token of this model.");
        }
    }

    void accept(llama_token token) {
        const std::string & piece = vocab->token_to_piece(token);
        if (!is_waiting || std::count(triggers->tokens.begin(), triggers->tokens.end(), token) > 0) {
            is_waiting = false;
            follow(token, piece);
            return;
        }
        waiting_tokens.emplace_back(token, waiting_text.size());
        waiting_text += piece;
        const size_t start = triggers->find(waiting_text, waiting_tokens.back().second, !is_mirror);
        if (start == std::string::npos) {
            return;
        }
        is_waiting = false;
        for (const auto & [earlier, offset] : std::exchange(waiting_tokens, {})) {
            const std::string_view text = vocab->token_to_piece(earlier);
            if (offset + text.size() > start) {
                follow(earlier, text.substr(start - std::min(start, offset)));
            }
        }
        waiting_text.clear();
    }

    grammar_sampler mirrored(const grammar_sampler * earlier) const {
        const bool can_reuse =
            earlier && earlier->automaton->grammar == automaton->grammar && !earlier->automaton->is_half_full();

        grammar_sampler mirror = *this;
        mirror.is_mirror       = true;
        mirror.automaton = can_reuse ? earlier->automaton : std::make_shared<grammar_automaton>(automaton->grammar);
        mirror.automaton->renew_budget();
        mirror.place.state = mirror.automaton->copy_of(*automaton, place.state);
        return mirror;
    }

    std::string next_bytes(size_t most) const {
        std::string bytes;
        for (int byte = 1; byte < 256 && bytes.size() <= most && !is_waiting && !can_end(); byte++) {
            // the first way finds no new states
            if (place.n_missing == 0 && byte < 0x80 ? automaton->allows_any(place.state, byte, byte) :
                                                      after_byte(place, byte).state != DEAD) {
                bytes += static_cast<char>(byte);
            }
        }
        return bytes;
    }

    bool follow_byte(uint8_t byte) {
        const grammar_place next = after_byte(place, byte);
        place                    = next.state == DEAD ? place : next;
        return next.state != DEAD;
    }

  private:
    void begin_token() {
        if (automaton->is_full()) {
            auto fresh  = std::make_shared<grammar_automaton>(automaton->grammar);
            place.state = fresh->copy_of(*automaton, place.state);
            automaton   = fresh;
        }
        // a mirror has one budget for a whole round
        if (!is_mirror) {
            automaton->renew_budget();
        }
    }

    // Only valid UTF-8 gets through, and only the start of a character that could be finished.
    grammar_place after_byte(grammar_place from, uint8_t byte) const {
        if (from.n_missing == 0 && byte < 0x80) {
            return { automaton->after_character(from.state, byte) };
        }
        if ((from.n_missing > 0) != ((byte & 0xc0) == 0x80) || byte >= 0xf8) {
            return {};
        }
        if (from.n_missing == 0) {
            from.n_missing = from.n_bytes = byte >= 0xf0 ? 4 : byte >= 0xe0 ? 3 : 2;
            from.bits                     = byte & (0x7f >> from.n_bytes);
        } else {
            from.bits = from.bits << 6 | (byte & 0x3f);
        }
        constexpr uint32_t LOWEST[] = { 0, 0, 0x80, 0x800, 0x10000 };

        const uint32_t shift = 6 * --from.n_missing;
        const uint32_t first = std::max(from.bits << shift, LOWEST[from.n_bytes]);
        uint32_t       last  = std::min(((from.bits + 1) << shift) - 1, 0x10ffffu);
        if (last >= 0xd800 && last <= 0xdfff) {  // surrogates
            last = 0xd7ff;
        }
        if (first > last || !automaton->allows_any(from.state, first, last)) {
            return {};
        }
        return from.n_missing > 0 ? from : grammar_place{ automaton->after_character(from.state, first) };
    }

    grammar_place after_text(llama_token token, std::string_view piece) const {
        if (gbnf::contains(automaton->grammar->named_tokens, token)) {
            return {};
        }
        grammar_place now = place;
        for (size_t at = 0; at < piece.size() && now.state != DEAD; at++) {
            now = after_byte(now, piece[at]);
        }
        return now;
    }

    grammar_automaton::state_id after_token_rule(llama_token token) const {
        return place.n_missing > 0 ? DEAD : automaton->after_token_rule(place.state, token);
    }

    bool can_end() const { return place.n_missing == 0 && automaton->can_end(place.state); }

    bool allows(llama_token token) const {
        if (vocab->is_eog(token)) {
            return can_end();
        }
        const std::string & piece = vocab->token_to_piece(token);
        return piece[0] != 0 && (after_text(token, piece).state != DEAD || after_token_rule(token) != DEAD);
    }

    void follow(llama_token token, std::string_view piece) {
        if (vocab->is_eog(token) && can_end()) {
            return;
        }
        begin_token();
        grammar_place next = after_text(token, piece);
        if (const auto as_token = after_token_rule(token); as_token != DEAD) {
            next = { next.n_missing > 0 ? as_token : automaton->either(next.state, as_token) };
        }
        if (next.state == DEAD) {
            throw std::invalid_argument("Token " + std::to_string(token) +
                                        " does not fit the grammar. If the last message is the assistant's, leave it "
                                        "out. Otherwise, check that logit_bias leaves the grammar a token to allow.");
        }
        place = next;
    }

    const llama_vocab *                vocab;
    std::shared_ptr<grammar_automaton> automaton;
    grammar_place                      place;
    bool                               is_mirror = false;

    std::shared_ptr<const grammar_triggers>     triggers;  // none unless the grammar is lazy
    bool                                        is_waiting = false;
    std::string                                 waiting_text;
    std::vector<std::pair<llama_token, size_t>> waiting_tokens;  // with their offsets in that text
};

grammar_sampler & grammar_of(const llama_sampler * sampler) {
    return *static_cast<grammar_sampler *>(sampler->ctx);
}

llama_sampler * wrapped(grammar_sampler grammar) {
    static llama_sampler_i methods = [] {
        llama_sampler_i all = {};
        all.name            = [](const llama_sampler *) {
            return "grammar";
        };
        all.accept = [](llama_sampler * self, llama_token token) {
            grammar_of(self).accept(token);
        };
        all.apply = [](llama_sampler * self, llama_token_data_array * candidates) {
            grammar_of(self).apply(*candidates);
        };
        all.reset = [](llama_sampler * self) {
            grammar_of(self).reset();
        };
        all.clone = [](const llama_sampler * self) {
            return wrapped(grammar_of(self));
        };
        all.free = [](llama_sampler * self) {
            delete &grammar_of(self);
        };
        return all;
    }();
    return llama_sampler_init(&methods, new grammar_sampler(std::move(grammar)));
}

}  // namespace

llama_sampler * make_grammar_sampler(const llama_vocab *              vocab,
                                     const std::string &              grammar,
                                     bool                             is_lazy,
                                     const std::vector<std::string> & trigger_patterns,
                                     const std::vector<llama_token> & trigger_tokens) {
    std::shared_ptr<grammar_triggers> triggers;
    if (is_lazy) {
        triggers         = std::make_shared<grammar_triggers>();
        triggers->tokens = trigger_tokens;
        for (const std::string & pattern : trigger_patterns) {
            triggers->add(pattern);
        }
    }
    return wrapped(grammar_sampler(vocab, gbnf::parse(vocab, grammar), triggers));
}

llama_sampler * mirror_grammar(const llama_sampler * original, const llama_sampler * earlier) {
    if (std::string_view(llama_sampler_name(original)) != "grammar") {
        return nullptr;
    }
    try {
        return wrapped(grammar_of(original).mirrored(earlier ? &grammar_of(earlier) : nullptr));
    } catch (const std::invalid_argument &) {
        return nullptr;
    }
}

std::string next_bytes(const llama_sampler * grammar, size_t most) {
    try {
        return grammar_of(grammar).next_bytes(most);
    } catch (const std::invalid_argument &) {
        return "";
    }
}

bool follow_byte(llama_sampler * grammar, char byte) {
    try {
        return grammar_of(grammar).follow_byte(byte);
    } catch (const std::invalid_argument &) {
        return false;
    }
}

std::vector<std::pair<uint32_t, uint32_t>> unicode_ranges(uint16_t categories) {
    std::vector<std::pair<uint32_t, uint32_t>> ranges;
    for (auto run = unicode_ranges_flags.begin(); run + 1 != unicode_ranges_flags.end(); ++run) {
        if (run->second & categories) {
            ranges.emplace_back(run->first, run[1].first - 1);
        }
    }
    return ranges;
}

}  // namespace dspark
