#include "own-spelling.h"

#include "dspark/chat/minicpm5.h"
#include "dspark/chat/reply-check.h"
#include "dspark/schema/values.h"

#include <algorithm>

namespace dspark {

own_spelling past_replies;

namespace {

struct respelt_prompt {
    llama_tokens tokens;
    size_t       n_cached = 0;
};

class turn_matcher {
  public:
    turn_matcher(const llama_vocab * vocab, const json & tools) : vocab(vocab), replies(tools) {}

    // The prompt with the cached turns in place of its own, for as long as they say the same.
    respelt_prompt respelt(const llama_tokens & prompt, const llama_tokens & cached) {
        const auto is_end = [&](llama_token token) {
            return llama_vocab_is_eog(vocab, token);
        };
        llama_tokens out;
        auto         ours = prompt.begin(), theirs = cached.begin();
        for (;;) {
            // A reply's last token is never computed, so the cache's last turn has no end.
            const auto our_end   = std::find_if(ours, prompt.end(), is_end);
            const auto their_end = std::find_if(theirs, cached.end(), is_end);
            if (our_end == prompt.end()) {
                break;
            }
            llama_tokens written(theirs, their_end), rendered(ours, our_end);
            if (!says_the_same(written, rendered)) {
                // If a limit or a stop string ended it, the cache has a little less or more than was sent.
                if (their_end == cached.end()) {
                    cut_to_common_text(written, rendered);
                    if (says_the_same(written, rendered)) {
                        out.insert(out.end(), written.begin(), written.end());
                        ours += rendered.size();
                    }
                }
                break;
            }
            out.insert(out.end(), theirs, their_end);
            out.push_back(*our_end);
            ours = our_end + 1;
            if (their_end == cached.end() || *their_end != *our_end) {
                break;
            }
            theirs = their_end + 1;
        }
        out.insert(out.end(), ours, prompt.end());
        const size_t n_cached = std::mismatch(out.begin(), out.end(), cached.begin(), cached.end()).first - out.begin();
        return { std::move(out), n_cached };
    }

  private:
    bool says_the_same(const llama_tokens & written, const llama_tokens & rendered) {
        if (written == rendered) {
            return true;
        }
        // The text of a message must not become a control token in this way either.
        const llama_tokens had = controls_in(written), allowed = controls_in(rendered);
        if (!std::includes(allowed.begin(), allowed.end(), had.begin(), had.end())) {
            return false;
        }
        const std::string theirs = text_of(written), ours = text_of(rendered);
        return theirs == ours || replies.are_same(theirs, ours);
    }

    // To the last place up to which they have the same text, and where a token ends in both.
    void cut_to_common_text(llama_tokens & one, llama_tokens & other) const {
        std::string first, second;  // since that place
        size_t      n_one = 0, n_other = 0;
        for (size_t i = 0, j = 0; string_starts_with(first, second) || string_starts_with(second, first);) {
            if (first == second) {
                n_one = i, n_other = j;
                first = second = "";
            }
            const bool is_first_behind = first.size() <= second.size();
            if (is_first_behind ? i == one.size() : j == other.size()) {
                break;
            }
            is_first_behind ? first += text_of({ one[i++] }) : second += text_of({ other[j++] });
        }
        one.resize(n_one);
        other.resize(n_other);
    }

    llama_tokens controls_in(const llama_tokens & tokens) const {
        llama_tokens sorted;
        std::copy_if(tokens.begin(), tokens.end(), std::back_inserter(sorted),
                     [&](llama_token token) { return llama_vocab_is_control(vocab, token); });
        std::sort(sorted.begin(), sorted.end());
        return sorted;
    }

    // Piece by piece, since some vocabularies tidy the spaces of a whole text.
    std::string text_of(const llama_tokens & tokens) const {
        std::string text;
        for (const llama_token token : tokens) {
            text += common_token_to_piece(vocab, token, /* special = */ true);
        }
        return text;
    }

    const llama_vocab * vocab;
    minicpm5_replies    replies;
};

bool is_reproducible(const common_params_sampling & sampling) {
    return sampling.seed != LLAMA_DEFAULT_SEED || sampling.temp <= 0 || sampling.top_k == 1 || sampling.n_probs > 0;
}

// Only the chat route sets that key.
bool has_past_reply(const json & body) {
    const json & messages = member(body, "messages");
    return body.contains(REPLY_SCHEMA) && messages.is_array() &&
           std::any_of(messages.begin(), messages.end(),
                       [](const json & message) { return member(message, "role") == "assistant"; });
}

}  // namespace

void own_spelling::note(int slot, const server_task & task, const server_tokens & held) {
    const task_params & params = task.params;
    conversation        ended  = { held.get_text_tokens(), params.dspark.api_key,
                                   !params.dspark.store_prompt || !params.cache_prompt };

    const std::lock_guard lock(mutex);
    latest[slot] = std::move(ended);
}

void own_spelling::note_copy(int from, int to) {
    const std::lock_guard lock(mutex);
    latest[to] = latest[from];
}

std::vector<llama_tokens> own_spelling::visible_to(const server_task & task) const {
    const request_settings &  asker = task.params.dspark;
    std::vector<llama_tokens> visible;

    const std::lock_guard lock(mutex);
    for (const auto & [slot, held] : latest) {
        if (held.api_key == asker.api_key && (!held.is_private || !asker.store_prompt)) {
            visible.push_back(held.tokens);
        }
    }
    return visible;
}

void own_spelling::apply(server_task &        task,
                         const json &         body,
                         const prompt_store * store,
                         const llama_vocab *  vocab,
                         int                  n_ctx) const {
    if (!task.params.cache_prompt || task.tokens.has_mtmd || is_reproducible(task.params.sampling) ||
        !has_past_reply(body)) {
        return;
    }
    std::vector<llama_tokens> candidates = visible_to(task);
    if (store && store->is_on()) {
        const auto is_token = [n_vocab = llama_vocab_n_tokens(vocab)](llama_token token) {
            return token >= 0 && token < n_vocab;
        };
        for (prompt_store::entry & file : store->entries({})) {
            // A file's checksum is tested only when it is loaded.
            if (std::all_of(file.tokens.begin(), file.tokens.end(), is_token)) {
                candidates.push_back(std::move(file.tokens));
            }
        }
    }
    const llama_tokens prompt = task.tokens.get_text_tokens();
    turn_matcher       matcher(vocab, member(body, "tools"));
    respelt_prompt     best;
    size_t             n_fewest_new = SIZE_MAX;
    for (const llama_tokens & cached : candidates) {
        respelt_prompt next  = matcher.respelt(prompt, cached);
        const size_t   n_new = next.tokens.size() - next.n_cached;
        if (n_new < n_fewest_new && next.tokens.size() < static_cast<size_t>(n_ctx)) {
            n_fewest_new = n_new;
            best         = std::move(next);
        }
    }
    if (best.n_cached > 0) {
        task.tokens = server_tokens(best.tokens, /* has_mtmd = */ false);
    }
}

}  // namespace dspark
