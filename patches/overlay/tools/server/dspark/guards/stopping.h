// Lets a stop signal end every running and waiting request with an error, so that the server need not wait for them.
#pragma once

#include <atomic>

namespace dspark {

inline std::atomic<bool> are_replies_stopped = false;

}  // namespace dspark
