#include "loop-grammar.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <utility>

namespace dspark {

namespace {

// Walks a grammar a byte at a time, as a way out may begin in the middle of one of the passage's tokens.
class grammar_walk {
  public:
    grammar_walk(llama_sampler * grammar, const llama_vocab * vocab) : grammar(grammar), vocab(vocab) {
        byte_tokens.fill(LLAMA_TOKEN_NULL);
        for (llama_token token = 0; token < llama_vocab_n_tokens(vocab); token++) {
            char       byte;
            const bool is_byte = llama_token_to_piece(vocab, token, &byte, 1, 0, true) == 1;
            const bool is_mark = llama_vocab_get_attr(vocab, token) & LLAMA_TOKEN_ATTR_USER_DEFINED;
            if (is_byte) {
                byte_tokens[static_cast<uint8_t>(byte)] = token;
            }
            if (is_byte || is_mark || llama_vocab_is_control(vocab, token) || llama_vocab_is_eog(vocab, token)) {
                probes.push_back({ token, 0.0f, 0.0f });
            }
        }
    }

    // A token stays whole unless the grammar reads it as characters.
    llama_tokens steps_of(llama_token token) const {
        llama_tokens bytes;
        for (const uint8_t byte : common_token_to_piece(vocab, token)) {
            bytes.push_back(byte_tokens[byte]);
        }
        const bool is_text = !bytes.empty() && !llama_vocab_is_control(vocab, token) &&
                             std::count(bytes.begin(), bytes.end(), LLAMA_TOKEN_NULL) == 0 && allows(bytes.front());
        return is_text ? bytes : llama_tokens{ token };
    }

    std::vector<bool> open_ways() const {
        std::vector<llama_token_data> tried      = probes;
        llama_token_data_array        candidates = { tried.data(), tried.size(), -1, false };
        llama_sampler_apply(grammar, &candidates);
        std::vector<bool> ways;
        for (const llama_token_data & probe : tried) {
            ways.push_back(std::isfinite(probe.logit));
        }
        return ways;
    }

    // True if one of them is new.
    bool add_open_ways(std::vector<bool> & known) const {
        std::vector<bool> all = open_ways();
        std::transform(all.begin(), all.end(), known.begin(), all.begin(), std::logical_or<bool>());
        return std::exchange(known, all) != all;
    }

    bool take(llama_token token) {
        const bool is_allowed = allows(token);
        if (is_allowed) {
            llama_sampler_accept(grammar, token);
        }
        return is_allowed;
    }

  private:
    bool allows(llama_token token) const {
        llama_token_data       probe      = { token, 0.0f, 0.0f };
        llama_token_data_array candidates = { &probe, 1, -1, false };
        llama_sampler_apply(grammar, &candidates);
        return std::isfinite(probe.logit);
    }

    llama_sampler *               grammar;
    const llama_vocab *           vocab;
    std::array<llama_token, 256>  byte_tokens;
    std::vector<llama_token_data> probes;
};

}  // namespace

int required_repeats(llama_sampler *      grammar,
                     const llama_vocab *  vocab,
                     const llama_tokens & passage,
                     int                  n_usual,
                     int                  most) {
    if (!grammar) {
        return 0;
    }
    grammar_walk                   walk(grammar, vocab);
    llama_tokens                   steps;
    std::vector<std::vector<bool>> usual_ways;
    bool                           is_any_closed = false;
    for (const llama_token token : passage) {
        for (const llama_token step : walk.steps_of(token)) {
            steps.push_back(step);
            const auto & ways = usual_ways.emplace_back(walk.open_ways());
            is_any_closed |= std::count(ways.begin(), ways.end(), false) > 0;
            if (!walk.take(step)) {
                return 0;
            }
        }
    }
    // None is closed while a lazy grammar waits for its trigger.
    for (int repeat = 2; is_any_closed && repeat <= most; repeat++) {
        const bool is_probed = repeat <= n_usual || (repeat & (repeat - 1)) == 0 || repeat == most;
        for (size_t i = 0; i < steps.size(); i++) {
            if (is_probed && walk.add_open_ways(usual_ways[i]) && repeat > n_usual) {
                return repeat;
            }
            if (!walk.take(steps[i])) {
                return walk.add_open_ways(usual_ways[i]) ? repeat : 0;
            }
        }
    }
    return 0;
}

}  // namespace dspark
