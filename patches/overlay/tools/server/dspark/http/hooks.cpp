// The hooks of the HTTP server: its guards, its routes, and its stop.
#include "dspark/hooks.h"

#include "admission.h"
#include "dspark/apis/page.h"
#include "dspark/apis/routes.h"
#include "dspark/guards/request-limits.h"
#include "dspark/guards/stopping.h"
#include "privacy.h"
#include "server-context.h"
#include "signals.h"
#include "slot-files.h"

#include <cpp-httplib/httplib.h>

namespace dspark {

namespace {

void answer_in_own_terms(const httplib::Request & request, httplib::Response & response, int max_body_mib) {
    const bool        is_unknown = response.status == 404 && response.body.empty();
    const std::string given =
        is_unknown ? apis::error_object(apis::error_of(404, "File Not Found")).dump_safe() : response.body;
    if (const auto body = apis::error_body(request.path, response.status, given, max_body_mib)) {
        response.set_content(*body, "application/json; charset=utf-8");
    }
}

// Browsers take one origin in this header, never a list.
void name_one_origin(const httplib::Request & request, httplib::Response & response, const std::string & allowed) {
    const auto header = response.headers.find("Access-Control-Allow-Origin");
    if (header == response.headers.end() || header->second != allowed) {
        return;
    }
    const auto        origins = string_split<std::string>(allowed, ',');
    const std::string asking  = request.get_header_value("Origin");
    const bool        is_one  = std::any_of(origins.begin(), origins.end(),
                                            [&](const auto & origin) { return string_strip(origin) == asking; });
    header->second            = is_one ? asking : origins.empty() ? "" : origins.front();
    response.set_header("Vary", "Origin");
}

}  // namespace

void server_hooks::set_up_listener(httplib::Server & listener, const common_params & params) {
    using httplib::Request, httplib::Response;
    using outcome = httplib::Server::HandlerResponse;

    listener_params = &params;
    listener.set_error_handler([&params](const Request & request, Response & response) {
        answer_in_own_terms(request, response, params.dspark.max_body_mib);
    });
    listener.set_post_routing_handler([&params](const Request & request, Response & response) {
        name_one_origin(request, response, params.cors_origins);
    });

    if (const size_t max_bytes = static_cast<size_t>(params.dspark.max_body_mib) << 20) {
        listener.set_payload_max_length(max_bytes);
        listener.set_pre_request_handler([max_bytes](const Request & request, Response & response) {
            if (request.get_header_value_u64("Content-Length") <= max_bytes) {
                return outcome::Unhandled;
            }
            response.status = 413;
            return outcome::Handled;
        });
    }
}

void server_hooks::set_up_routes(server_http_context & http,
                                 server_routes &       routes,
                                 const common_params & params,
                                 bool                  is_router,
                                 http_handler (*catching)(http_handler)) {
    release_large_blocks();
    if (!is_router) {
        for (http_handler * route :
             { &routes.post_completions, &routes.post_completions_oai, &routes.post_chat_completions,
               &routes.post_infill, &routes.post_transcriptions_oai }) {
            *route = admitting(*route, params);
        }
        routes.post_slots =
            with_stamped_files(routes.post_slots, params, [this, &params] { return current_store(params); });
    }
    if (is_router && params.dspark.models_fixed) {
        // The first handler of a route wins, so these hide those that download and delete.
        const auto unknown = [](const server_http_req &) {
            return apis::json_response(apis::error_object(apis::error_of(404, "File Not Found")), 404);
        };
        http.post("/models", unknown);
        http.del("/models", unknown);
    }
    apis::set_up_routes(http, routes, params, catching);
}

std::unordered_set<std::string> server_hooks::app_routes() const {
    return apis::app_routes(*listener_params);
}

// Docker and Podman forward a container's requests to loopback under these names. A network's own name server could
// point a web page at them too, so they pass only where the key is checked next.
bool server_hooks::knows_host(const httplib::Request & request, const std::string & host) const {
    return !listener_params->api_keys.empty() && !request.has_header("Origin") &&
           (host == "host.docker.internal" || host == "host.containers.internal");
}

std::string server_hooks::why_forbidden(const httplib::Request & request, bool is_host_allowed) const {
    return apis::forbidden_message(is_host_allowed, request.get_header_value("Host"),
                                   request.get_header_value("Origin"));
}

server_hooks::http_handler server_hooks::discreet(http_handler handler) const {
    return [handler = std::move(handler)](const server_http_req & request) {
        if (!is_private(request.body)) {
            return handler(request);
        }
        stop_debug_log();
        try {
            return handler(request);
        } catch (const std::exception & error) {
            const bool is_mistake =
                dynamic_cast<const std::invalid_argument *>(&error) || dynamic_cast<const common_json_error *>(&error);
            const int status = is_mistake ? 400 : 500;
            SRV_WRN("%s", "got exception: (not logged)\n");
            return apis::json_response(apis::error_object(apis::error_of(status, error.what())), status);
        }
    };
}

server_hooks::signal_function server_hooks::prepare_stop(std::function<void(int)> & shutdown,
                                                         signal_function            handler) const {
    shutdown = [theirs = shutdown](int signal) {
        are_replies_stopped = true;
        theirs(signal);
    };
    return relayed_to_thread(handler);
}

}  // namespace dspark
