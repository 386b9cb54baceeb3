// Proposes what followed an earlier match of the latest text, which pays when a reply copies its prompt.
#pragma once

#include "copying.h"
#include "dspark/schedule/acceptance.h"
#include "spelling.h"

namespace dspark {

// One for each reply. It matches bytes, since a copy is often cut into other tokens than its source. It keeps no index:
// a scan of 32,000 tokens takes about 0.1 ms, and a long copy needs none.
class context_lookup {
  public:
    explicit context_lookup(const token_spelling & spelling) : spelling(&spelling) {}

    // The text is now `before` and then `last`.
    void follow(const token_list & before, int32_t last);

    // Up to `n_tokens` that would follow the text and then `proposed`.
    token_guesses guess(const token_list & proposed, int n_tokens);

  private:
    void       append(int32_t token);
    void       cut_to(size_t n_tokens);
    token_list tokens_of_source(size_t source, size_t start) const;

    const token_spelling * spelling;
    token_list             tokens;
    std::vector<size_t>    starts = { 0 };  // of each token in the text, and then its end
    std::string            text;
    copy_tracker           tracker;
};

}  // namespace dspark
