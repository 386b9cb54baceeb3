// What is known of one reply without a draft model: its text, its rules, and what earlier replies said.
#pragma once

#include "dspark/sampling/rules.h"
#include "joiner.h"
#include "reply-facts.h"
#include "text/lookup.h"
#include "text/memory.h"

namespace dspark {

class vocabulary_spelling final : public token_spelling {
  public:
    explicit vocabulary_spelling(const llama_vocab * vocab) : vocab(vocab) {}

    void append_text(int32_t token, std::string & text) const override;

    bool is_end(int32_t token) const { return llama_vocab_is_eog(vocab, token); }

  private:
    token_list tokenize(std::string_view text) const override;

    const llama_vocab * vocab;
};

class reply_sources {
  public:
    // `memory` is that of the reply's owner.
    reply_sources(const reply_facts &         facts,
                  const token_list &          prompt,
                  const vocabulary_spelling & spelling,
                  reply_memory &              memory,
                  penalty_record &            penalties);

    // A token of the reply.
    void add(int32_t token) {
        written.tokens.push_back(token);
        rules.note(token);
    }

    // Lookup alone, or all sources. They last for this round, in which the text is `before` and then `last`.
    free_sources lookup_only(const token_list & before, int32_t last);
    free_sources all(const token_list & before, int32_t last);

    // The reply has ended.
    void remember();

    draft_rules rules;

  private:
    token_guesses forced_after(const token_list & proposed);

    const vocabulary_spelling & spelling;
    reply_memory &              memory;
    bool                        may_reuse;
    bool                        may_keep;
    context_lookup              lookup;
    remembered_reply            written;
};

}  // namespace dspark
