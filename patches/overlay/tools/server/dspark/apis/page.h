// What a browser gets at `/`.
#pragma once

#include <string>
#include <unordered_set>
#include <vector>

struct common_params;

namespace dspark::apis {

struct served_model;

// For a server without the chat app. With a `reason`, that takes the place of the models.
std::string start_page(const std::string &               url,
                       int                               port,
                       const std::vector<served_model> & models,
                       const std::string &               reason);

// If --path is the chat app, the routes of its files. A browser must load them before the app can ask for the key.
std::unordered_set<std::string> app_routes(const common_params & params);

}  // namespace dspark::apis
