// Proposes what recent replies said after the same tokens, which pays when agents and batches repeat themselves.
#pragma once

#include "dspark/schedule/acceptance.h"
#include "spelling.h"

#include <unordered_map>

namespace dspark {

// A reply as the memory sees it.
struct remembered_reply {
    remembered_reply() = default;

    // `settings` stands for whatever else decides the reply, such as its seed.
    remembered_reply(const token_list & prompt, uint64_t settings);

    uint64_t   request = 0;  // a hash of those two
    token_list tokens;       // the prompt's last few, and then the reply's
};

// One for each API key, or the speed of a reply would tell what another key's requests wrote. It takes 1.3 MB when full,
// and then forgets the older half.
class reply_memory {
  public:
    static constexpr size_t CAPACITY = 1 << 17;  // tokens

    void add(const remembered_reply & reply);

    // Up to `n_tokens` that would follow the reply and then `proposed`.
    token_guesses guess(const remembered_reply & reply, const token_list & proposed, int n_tokens) const;

  private:
    struct match {
        size_t next;    // where its next token is
        size_t length;  // in tokens
    };

    void               index_from(size_t first);
    void               forget_older_half();
    size_t             same_request(uint64_t request, const token_list & text) const;
    std::vector<match> matches(uint64_t request, const token_list & text) const;

    token_list                           tokens;  // with NO_TOKEN after each reply
    std::vector<uint32_t>                latest;  // by the hash of a few tokens, the last place that follows them; or 0
    std::vector<uint32_t>                earlier;  // by place, the one before it with the same hash
    std::unordered_map<uint64_t, size_t> starts;   // by request
};

}  // namespace dspark
