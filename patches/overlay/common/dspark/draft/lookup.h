// Proposes what followed an earlier match of the latest tokens, which pays when a reply copies its prompt.
#pragma once

#include "dspark/schedule/acceptance.h"

#include <cstddef>
#include <cstdint>
#include <vector>

namespace dspark {

// One for each sequence. It keeps no index, so the text may change in any way between calls: a scan of 32,000 tokens
// costs about as much as the server's own copy of them.
class context_lookup {
  public:
    // The text is `before` and then `last`.
    token_proposal propose(const std::vector<int32_t> & before, int32_t last, int n_tokens);

  private:
    // Where the latest long match ended, and how long the text was then. After a change, a copy tends to go on nearby.
    size_t copied_from = 0;
    size_t copied_to   = 0;
};

}  // namespace dspark
