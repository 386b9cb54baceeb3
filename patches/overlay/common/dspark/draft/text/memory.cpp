#include "memory.h"

#include <algorithm>
#include <cmath>

namespace dspark {

namespace {

constexpr size_t KEY_TOKENS     = 3;
constexpr size_t LEAD_IN        = 4;  // tokens of the prompt
constexpr int    HASH_BITS      = 16;
constexpr size_t MOST_MATCHES   = 32;
constexpr size_t LONGEST_RECALL = 64;
constexpr size_t SAME_REQUEST   = 256;  // the length of match that it counts as

uint64_t hash_of(const int32_t * first, const int32_t * end, uint64_t hash = 0) {
    for (; first != end; ++first) {
        hash = (hash ^ hash >> 29 ^ static_cast<uint32_t>(*first)) * 0x9e3779b97f4a7c15 + 1;
    }
    return hash;
}

size_t bucket_before(const int32_t * end) {
    return hash_of(end - KEY_TOKENS, end) >> (64 - HASH_BITS);
}

}  // namespace

remembered_reply::remembered_reply(const token_list & prompt, uint64_t settings) :
    request(hash_of(prompt.data(), prompt.data() + prompt.size(), settings)),
    tokens(prompt.end() - std::min(prompt.size(), LEAD_IN), prompt.end()) {}

void reply_memory::index_from(size_t first) {
    latest.resize(size_t(1) << HASH_BITS);
    earlier.resize(tokens.size());
    for (size_t next = std::max(first, KEY_TOKENS); next < tokens.size(); ++next) {
        if (tokens[next] != NO_TOKEN) {
            uint32_t & last = latest[bucket_before(tokens.data() + next)];
            earlier[next]   = last;
            last            = next;
        }
    }
}

void reply_memory::forget_older_half() {
    const size_t n_forgotten = tokens.size() - CAPACITY / 2;
    tokens.erase(tokens.begin(), tokens.begin() + n_forgotten);
    for (auto start = starts.begin(); start != starts.end();) {
        const bool is_forgotten = start->second < n_forgotten;
        start->second -= n_forgotten;
        start = is_forgotten ? starts.erase(start) : std::next(start);
    }
    latest.clear();
    index_from(0);
}

// The place after the text, if the same request was last answered with it; or 0.
size_t reply_memory::same_request(uint64_t request, const token_list & text) const {
    const auto start   = starts.find(request);
    const bool is_same = start != starts.end() && start->second + text.size() < tokens.size() &&
                         std::equal(text.begin(), text.end(), tokens.begin() + start->second);
    return is_same ? start->second + text.size() : 0;
}

void reply_memory::add(const remembered_reply & reply) {
    if (reply.tokens.size() <= LEAD_IN + KEY_TOKENS || same_request(reply.request, reply.tokens) > 0) {
        return;
    }
    const size_t n_tokens = std::min(reply.tokens.size(), CAPACITY / 2 - 1);
    if (tokens.size() + n_tokens >= CAPACITY) {
        forget_older_half();
    }
    const size_t start = starts[reply.request] = tokens.size();
    tokens.insert(tokens.end(), reply.tokens.begin(), reply.tokens.begin() + n_tokens);
    tokens.push_back(NO_TOKEN);
    index_from(start);
}

std::vector<reply_memory::match> reply_memory::matches(uint64_t request, const token_list & text) const {
    if (const size_t next = same_request(request, text); next > 0 && tokens[next] != NO_TOKEN) {
        return {
            { next, SAME_REQUEST }
        };
    }
    std::vector<match> found;
    size_t             next = text.size() < KEY_TOKENS ? 0 : latest[bucket_before(text.data() + text.size())];
    for (size_t n_tried = 0; next > 0 && n_tried < MOST_MATCHES; ++n_tried, next = earlier[next]) {
        const size_t most   = std::min({ LONGEST_RECALL, next, text.size() });
        size_t       length = 0;
        while (length < most && tokens[next - 1 - length] == text[text.size() - 1 - length]) {
            ++length;
        }
        if (length >= KEY_TOKENS) {
            found.push_back({ next, length });
        }
    }
    return found;
}

// The matches vote on each token, and longer ones count for more.
token_guesses reply_memory::guess(const remembered_reply & reply, const token_list & proposed, int n_tokens) const {
    if (tokens.empty()) {
        return {};
    }
    token_list text = reply.tokens;
    text.insert(text.end(), proposed.begin(), proposed.end());

    token_guesses guesses;
    for (std::vector<match> voters = matches(reply.request, text);
         !voters.empty() && static_cast<int>(guesses.size()) < n_tokens;) {
        const auto votes_for = [&](int32_t token, bool is_for) {
            float votes = 0.0f;
            for (const match & voter : voters) {
                votes += (tokens[voter.next] == token) == is_for ? voter.length * voter.length : 0;
            }
            return votes;
        };
        int32_t token = NO_TOKEN;
        float   votes = 0.0f;
        for (const match & voter : voters) {
            if (const int32_t its = tokens[voter.next]; its != token && votes_for(its, true) > votes) {
                votes = votes_for(token = its, true);
            }
        }
        if (token == NO_TOKEN) {
            break;
        }
        // as for lookup, but two replies are less alike than a copy and its source
        const float against = votes_for(token, false);
        const float alone   = 0.75f * std::log(votes) - 2.7f;
        guesses.push_back({
            token, { -std::log(std::exp(-alone) + against / votes), against > 0.0f ? -2.0f : 0.0f }
        });

        const auto dissents = [&](const match & voter) {
            return tokens[voter.next] != token;
        };
        voters.erase(std::remove_if(voters.begin(), voters.end(), dissents), voters.end());
        for (match & voter : voters) {
            voter = { voter.next + 1, voter.length + 1 };
        }
    }
    return guesses;
}

}  // namespace dspark
