// Stop strings apply to a reply's answer, and not to its thinking.
#pragma once

#include "server-task.h"

#include <optional>

namespace dspark {

struct stop_string {
    std::string text;
    size_t      offset;  // in the part that was searched
};

// In the last `n_unsent` bytes of what the model has said.
std::optional<stop_string> first_stop_string(const llama_context * ctx,
                                             const task_params &   params,
                                             std::string_view      said,
                                             size_t                n_unsent);

}  // namespace dspark
