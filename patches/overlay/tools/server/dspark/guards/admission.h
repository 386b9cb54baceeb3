// Limits on requests, and the answers that name them.
#pragma once

#include "server-common.h"

#include <atomic>

namespace dspark {

// A completion's place among those that run or wait, held until its response ends.
class queue_place {
  public:
    queue_place()                                = default;
    queue_place(const queue_place &)             = delete;
    queue_place & operator=(const queue_place &) = delete;

    ~queue_place() { n_admitted -= is_admitted; }

    bool enter(const common_params & params) {
        is_admitted = ++n_admitted <= params.n_parallel + params.dspark.max_queue || params.dspark.max_queue == 0;
        n_admitted -= !is_admitted;
        return is_admitted;
    }

    static json refusal(const common_params & params) {
        return format_error_response(
            string_format(
                "The server is busy: %d requests are waiting. Try again shortly, or start it with a higher --parallel.",
                params.dspark.max_queue),
            ERROR_TYPE_UNAVAILABLE);
    }

  private:
    static inline std::atomic<int> n_admitted = 0;

    bool is_admitted = false;
};

// Docker and Podman forward a container's requests to loopback under these names. A network's own name server could
// point a web page at them too, so they pass only where the key is checked next.
inline bool is_container_with_key(const common_params & params, const std::string & host, bool has_origin) {
    return !params.api_keys.empty() && !has_origin &&
           (host == "host.docker.internal" || host == "host.containers.internal");
}

// Browsers take one origin in Access-Control-Allow-Origin, never a list.
inline std::string origin_to_allow(const std::string & allowed, const std::string & origin) {
    const auto origins = string_split<std::string>(allowed, ',');
    for (const std::string & entry : origins) {
        if (string_strip(entry) == origin) {
            return origin;
        }
    }
    return origins.empty() ? "" : origins.front();
}

}  // namespace dspark
