// Shows a model its past replies in the tokens that it wrote, which are the ones in the cache.
//
// A client sends a reply back as a message, and the template and the tokenizer may then spell it in another way. From
// there on, all of it would be computed again.
#pragma once

#include "prompt-store.h"
#include "server-task.h"

#include <map>
#include <mutex>

namespace dspark {

class own_spelling {
  public:
    // Before the reply is sent, since the next request may come at once. `held` has the prompt and the reply.
    void note(int slot, const server_task & task, const server_tokens & held);

    // One slot now holds what another did.
    void note_copy(int from, int to);

    // Changes the spelling of the task's past replies, and nothing that they say. A request whose reply can be
    // reproduced is left alone, as its prompt must not depend on what is cached. `store` may be null.
    void apply(server_task &        task,
               const json &         body,
               const prompt_store * store,
               const llama_vocab *  vocab,
               int                  n_ctx) const;

  private:
    struct conversation {
        llama_tokens tokens;
        std::string  api_key;
        bool         is_private = false;
    };

    std::vector<llama_tokens> visible_to(const server_task & task) const;

    mutable std::mutex          mutex;
    std::map<int, conversation> latest;  // by slot
};

extern own_spelling past_replies;

}  // namespace dspark
