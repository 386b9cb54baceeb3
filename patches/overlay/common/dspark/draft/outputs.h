// The rows of logits that a target needs, if its draft model writes `n_draft` tokens. Included by speculative.cpp.
#pragma once

#include "dspark/schedule/costs.h"

#include <algorithm>

namespace dspark::hooks {

inline int64_t outputs_per_request(int32_t n_draft) {
    return 1 + (n_draft > 0 ? std::max(n_draft, MAX_DRAFT_LENGTH) : 0);
}

// Requests that run at once share the length of one long step.
inline int64_t outputs_in_all(int64_t n_requests, int32_t n_draft) {
    return std::max(n_requests * (1 + std::max(0, n_draft)), outputs_per_request(n_draft) + n_requests - 1);
}

}  // namespace dspark::hooks
