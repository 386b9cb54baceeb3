// Keeps the text of a request with "store_prompt": false out of the log.
#pragma once

#include "log.h"

#include <string_view>

namespace dspark {

// It does not parse the body, which may be faulty. Within a JSON string, the quotes would be escaped.
inline bool is_private(std::string_view body) {
    constexpr std::string_view KEY = "\"store_prompt\"";

    for (size_t at = body.find(KEY); at != body.npos; at = body.find(KEY, at + 1)) {
        const size_t value = body.find_first_not_of(": \t\r\n", at + KEY.size());
        if (value != body.npos && body.substr(value, 5) == "false") {
            return true;
        }
    }
    return false;
}

// Debug lines quote requests, and whatever a slot still holds of earlier ones, so they stop for good.
inline void stop_debug_log() {
    if (common_log_get_verbosity_thold() >= LOG_LEVEL_DEBUG) {
        common_log_set_verbosity_thold(LOG_LEVEL_TRACE);
        LOG_WRN("debug lines are left out from here on, as a request has asked not to be stored\n");
    }
}

}  // namespace dspark
