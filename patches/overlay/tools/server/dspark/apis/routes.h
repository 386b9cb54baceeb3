// Serves the APIs by way of the server's own routes, in a router as in a server of one model.
#pragma once

#include "server-http.h"

struct server_routes;

namespace dspark::apis {

// Turns what a handler throws into its answer.
using catcher = server_http_context::handler_t (*)(server_http_context::handler_t);

// Wraps some of `routes` before the server registers them, and registers those that it does not have.
void set_up_routes(server_http_context & http, server_routes & routes, const common_params & params, catcher catching);

}  // namespace dspark::apis
