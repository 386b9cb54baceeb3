// Refuses a completion at once while too many wait, so that its client can try another server.
#pragma once

#include "dspark/apis/shared/errors.h"
#include "dspark/apis/shared/exchange.h"
#include "server-common.h"

#include <atomic>

namespace dspark {

// A request keeps its place among those that run or wait until its response ends.
inline apis::handler admitting(const apis::handler & completing, const common_params & params) {
    static std::atomic<int> n_admitted = 0;

    return [completing, &params](const server_http_req & request) {
        const int                   n_with_this = ++n_admitted;
        const std::shared_ptr<void> place(nullptr, [](void *) { n_admitted--; });
        if (params.dspark.max_queue > 0 && n_with_this > params.n_parallel + params.dspark.max_queue) {
            const std::string message = string_format(
                "The server is busy: %d requests are waiting. Try again shortly, or start it with a higher --parallel.",
                params.dspark.max_queue);
            server_http_res_ptr refusal = apis::json_response(apis::error_object(apis::error_of(503, message)), 503);
            refusal->headers["Retry-After"] = "1";
            return refusal;
        }
        server_http_res_ptr response = completing(request);
        if (response->is_stream()) {
            response->next = [place, next = std::move(response->next)](std::string & out) {
                return next(out);
            };
        }
        return response;
    };
}

}  // namespace dspark
