// Serves the three APIs by way of the server's own chat route, in a router as in a server of one model.
#pragma once

#include <string>

struct server_routes;

namespace dspark_apis {

void wrap_routes(server_routes & routes, const std::string & path_prefix);

// Ends every running and waiting request with an error. Safe in a signal handler.
void stop_replies();

}  // namespace dspark_apis
