#include "lookup.h"

#include <algorithm>
#include <cmath>

namespace dspark {

namespace {

constexpr size_t MAX_MATCH    = 32;  // a longer one is no likelier to go on
constexpr size_t LONG_MATCH   = 6;
constexpr size_t NEARBY       = 24;  // tokens that a change may add or skip
constexpr size_t NEARBY_BONUS = 3;   // in matched tokens

struct match {
    size_t end    = 0;  // the index of its last token
    size_t length = 0;
    size_t score  = 0;
};

// The logit of the next token being the same too: about 12% after one token, 50% after 4 and 90% after 16.
float confidence_after(size_t n_matched) {
    return 1.5f * std::log(static_cast<float>(std::min(n_matched, MAX_MATCH))) - 2.0f;
}

}  // namespace

token_proposal context_lookup::propose(const std::vector<int32_t> & before, int32_t last, int n_tokens) {
    const size_t size       = before.size();
    const bool   was_copied = copied_to > 0 && size > copied_to && size - copied_to <= NEARBY;

    const auto match_at = [&](size_t end, size_t bonus) {
        size_t length = 1;
        while (length < MAX_MATCH && length <= end && before[end - length] == before[size - length]) {
            ++length;
        }
        return match{ end, length, length + bonus };
    };

    match best;
    if (was_copied) {
        // straight on from the last round first, as a text may repeat itself within the range
        const size_t straight = copied_from + size - copied_to;
        if (straight < size && before[straight] == last) {
            best = match_at(straight, NEARBY_BONUS);
        }
        for (size_t end = copied_from + 1; end < std::min(size, straight + NEARBY); ++end) {
            if (before[end] == last) {
                const match found = match_at(end, NEARBY_BONUS);
                best              = found.score > best.score ? found : best;
            }
        }
    }
    for (size_t end = size; end-- > best.score && best.score < MAX_MATCH;) {
        // only a match that reaches further back can win, which one more comparison rules out for most
        if (before[end] == last && (best.score == 0 || before[end - best.score] == before[size - best.score])) {
            const match found = match_at(end, 0);
            best              = found.score > best.score ? found : best;
        }
    }

    token_proposal proposal;
    if (best.length >= LONG_MATCH) {
        copied_from = best.end;
        copied_to   = size;
    }
    for (int i = 0; best.length > 0 && i < n_tokens; ++i) {
        // a match near the end runs on into its own proposal, as a repeating text does
        const size_t from  = best.end + 1 + i;
        const auto   token = from < size ? before[from] : from == size ? last : proposal.tokens[from - size - 1];
        proposal.tokens.push_back(token);
        proposal.evidence.push_back({ confidence_after(best.score + i), best.score > best.length ? 2.0f : 0.0f });
    }
    return proposal;
}

}  // namespace dspark
