#include "forced-text.h"

#include "../src/dspark/grammar/grammar-sampler.h"
#include "layout.h"
#include "llama-cpp.h"

#include <algorithm>
#include <cmath>

namespace dspark {

namespace {

constexpr size_t FEW_CHOICES   = 4;
constexpr size_t MOST_BYTES    = FEW_CHOICES + WHITE_SPACE.size();
constexpr size_t FORCED_BYTES  = 160;
constexpr size_t AFTER_CHOICE  = 16;  // bytes, which finish the token that holds it
constexpr float  FORCED        = 4.0f;
constexpr float  USUAL_SPACE   = 3.5f;
constexpr float  GUESSED_SPACE = 0.0f;

// Logits for the last token, which the model may join to the free text after it.
constexpr float OPEN_END   = 3.0f;
constexpr float OPEN_SPACE = -1.0f;

constexpr float UNNATURAL = 1.5f;  // off the logit of a token that a tokenizer would not have started there

// Appends the likely bytes to the text, and returns a logit for each.
std::vector<float> write_forced(const llama_sampler * start, std::string & text) {
    const llama_sampler_ptr grammar(llama_sampler_clone(start));
    std::vector<float>      logits;

    const auto write = [&](char byte, float logit) {
        const bool is_allowed = follow_byte(grammar.get(), byte);
        if (is_allowed) {
            text += byte;
            logits.push_back(logit);
        }
        return is_allowed;
    };
    for (size_t most = FORCED_BYTES; logits.size() < most;) {
        std::string  choices = next_bytes(grammar.get(), MOST_BYTES);
        const size_t n_all   = choices.size();
        if (n_all > 1) {
            choices.erase(std::remove_if(choices.begin(), choices.end(), is_white_space), choices.end());
        }
        if (choices.empty() || choices.size() > FEW_CHOICES) {
            break;
        }
        if (choices.size() < n_all) {
            const space_guess space = space_before(text, choices[0]);
            if (!space.text.empty() && write(space.text[0], space.is_usual ? USUAL_SPACE : GUESSED_SPACE)) {
                continue;
            }
        }
        if (choices.size() > 1) {
            most = std::min(most, logits.size() + AFTER_CHOICE);
        }
        if (!write(choices[0], choices.size() > 1 ? -0.5f - std::log(choices.size() - 1.0f) : FORCED)) {
            break;
        }
    }
    return logits;
}

}  // namespace

bool is_anything_forced(const llama_sampler * grammar) {
    const size_t n_choices = next_bytes(grammar, MOST_BYTES).size();
    return n_choices > 0 && n_choices <= MOST_BYTES;
}

token_guesses guess_forced(const llama_sampler * grammar, std::string text, const token_spelling & spelling) {
    const size_t             start  = text.size();
    const std::vector<float> logits = write_forced(grammar, text);
    if (logits.empty()) {
        return {};
    }
    const token_spelling::spelled found = spelling.spell(text, start);

    token_guesses guesses;
    auto          first = logits.begin();
    for (const int32_t token : found.tokens) {
        const auto end   = first + spelling.size_of(token);
        float      logit = first == end ? FORCED : *std::min_element(first, end);
        if (end == logits.end()) {
            logit = std::min(logit, is_white_space(text.back()) ? OPEN_SPACE : OPEN_END);
        }
        guesses.push_back({ token, { logit - (guesses.empty() && !found.is_natural ? UNNATURAL : 0.0f) } });
        first = end;
    }
    return guesses;
}

}  // namespace dspark
