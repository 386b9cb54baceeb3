// Bounds on a completion's settings, as docs/limits.md states them.
#pragma once

#include "server-task.h"

namespace dspark {

// Throws std::invalid_argument with the cause. Each of a request's prompts gets a copy of the settings.
void check_limits(task_params & params, const json & request, size_t n_prompts, int n_ctx);

// Has the memory of a large request go back to the system when the request ends.
void release_large_blocks();

}  // namespace dspark
