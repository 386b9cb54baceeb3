#include "reply-sources.h"

#include "common.h"
#include "text/forced-text.h"

namespace dspark {

namespace {

constexpr size_t LAYOUT_TOKENS = 512;  // of the reply, that show how it is laid out

// Two requests with the same prompt and the same of this are likely to get the same reply.
uint64_t settings_of(const draw_settings & draw) {
    return draw.temperature > 0.0f ?
               (uint64_t(draw.seed) << 16) + 1 + uint64_t(std::min(draw.temperature, 50.0f) * 1000) :
               0;
}

}  // namespace

void vocabulary_spelling::append_text(int32_t token, std::string & text) const {
    text += common_token_to_piece(vocab, token, true);
}

token_list vocabulary_spelling::tokenize(std::string_view text) const {
    try {
        return common_tokenize(vocab, std::string(text), false, true);
    } catch (const std::exception &) {
        return {};  // a reply may hold bytes that the tokenizer has no token for
    }
}

reply_sources::reply_sources(const reply_facts &         facts,
                             const token_list &          prompt,
                             const vocabulary_spelling & spelling,
                             reply_memory &              memory,
                             penalty_record &            penalties) :
    rules(facts.sampler, *facts.sampling, penalties),
    spelling(spelling),
    memory(memory),
    may_reuse(facts.may_reuse),
    may_keep(facts.may_keep),
    lookup(spelling),
    written(prompt, settings_of(rules.draw_after({}))) {}

token_guesses reply_sources::forced_after(const token_list & proposed) {
    const llama_sampler * grammar = rules.grammar_after(proposed);
    if (!grammar || !is_anything_forced(grammar)) {
        return {};
    }
    std::string text;
    for (size_t i = written.tokens.size() - std::min(written.tokens.size(), LAYOUT_TOKENS); i < written.tokens.size();
         ++i) {
        spelling.append_text(written.tokens[i], text);
    }
    for (const int32_t token : proposed) {
        spelling.append_text(token, text);
    }
    return guess_forced(grammar, std::move(text), spelling);
}

free_sources reply_sources::lookup_only(const token_list & before, int32_t last) {
    lookup.follow(before, last);

    free_sources sources;
    sources.guess[FROM_CONTEXT] = [this](const token_list & proposed, int n_tokens) {
        return lookup.guess(proposed, n_tokens);
    };
    sources.allows = [this](const token_list & proposed, int32_t token) {
        return rules.allows(proposed, token);
    };
    return sources;
}

free_sources reply_sources::all(const token_list & before, int32_t last) {
    free_sources sources        = lookup_only(before, last);
    sources.guess[FROM_GRAMMAR] = [this](const token_list & proposed, int) {
        return forced_after(proposed);
    };
    if (may_reuse) {
        sources.guess[FROM_MEMORY] = [this](const token_list & proposed, int n_tokens) {
            return memory.guess(written, proposed, n_tokens);
        };
    }
    sources.is_end = [this](int32_t token) {
        return spelling.is_end(token);
    };
    return sources;
}

void reply_sources::remember() {
    if (may_keep) {
        memory.add(written);
    }
}

}  // namespace dspark
