#include "lookup.h"

#include <algorithm>

namespace dspark {

namespace {

constexpr size_t BYTES_PER_TOKEN = 5;     // more than most texts have; a caller that runs out asks again
constexpr float  ODD_SPLIT       = 2.0f;  // off the logit of a token that a tokenizer would not have started there
constexpr float  LINE_START      = -4.0f;

}  // namespace

void context_lookup::append(int32_t token) {
    tokens.push_back(token);
    spelling->append_text(token, text);
    starts.push_back(text.size());
}

void context_lookup::cut_to(size_t n_tokens) {
    tokens.resize(n_tokens);
    starts.resize(n_tokens + 1);
    text.resize(starts.back());
}

void context_lookup::follow(const token_list & before, int32_t last) {
    if (tokens.size() > before.size() || !std::equal(tokens.begin(), tokens.end(), before.begin())) {
        cut_to(0);
        tracker = {};
    }
    while (tokens.size() < before.size()) {
        append(before[tokens.size()]);
    }
    append(last);
    tracker.follow(text);
}

// The source's own tokens, if the text from `start` is an exact copy that begins with one. A model does not always
// write the tokens that its tokenizer would.
token_list context_lookup::tokens_of_source(size_t source, size_t start) const {
    const auto first = std::lower_bound(starts.begin(), starts.end() - 1, source);
    const auto size  = text.size() - start;
    if (source == 0 || *first != source || text.compare(source, size, text, start, size) != 0) {
        return {};
    }
    // a match near the end runs on into its own proposal, as a repeating text does
    token_list found;
    for (size_t index = first - starts.begin(), n_bytes = 0; n_bytes < size && found.size() < size; ++index) {
        found.push_back(index < tokens.size() ? tokens[index] : found[index - tokens.size()]);
        n_bytes += spelling->size_of(found.back());
    }
    return found;
}

token_guesses context_lookup::guess(const token_list & proposed, int n_tokens) {
    const size_t n_known = tokens.size();
    copy_tracker ahead   = tracker;
    if (!proposed.empty()) {
        std::for_each(proposed.begin(), proposed.end(), [&](int32_t token) { append(token); });
        ahead.follow(text);
    }
    const size_t start    = text.size();
    const size_t source   = ahead.source(text);
    const auto   outlooks = ahead.write_on(text, BYTES_PER_TOKEN * (n_tokens + 4));

    token_spelling::spelled found = { tokens_of_source(source, start) };
    if (found.tokens.empty()) {
        found = spelling->spell(text, start);
    }

    // the last token may be cut short
    token_guesses guesses;
    for (size_t i = 0, at = 0; i + 1 < found.tokens.size() && static_cast<int>(i) < n_tokens; ++i) {
        token_evidence evidence = { outlooks[at].confidence - (i == 0 && !found.is_natural ? ODD_SPLIT : 0.0f) };
        evidence.margin         = text[start + at - 1] == '\n' || text[start + at] == '\n' ? LINE_START : 0.0f;
        for (const size_t end = at + spelling->size_of(found.tokens[i]); at < end; ++at) {
            evidence.confidence = std::min(evidence.confidence, outlooks[at].ceiling);
        }
        guesses.push_back({ found.tokens[i], evidence });
    }
    cut_to(n_known);
    return guesses;
}

}  // namespace dspark
