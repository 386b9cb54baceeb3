// The routes that ours translate to, and the models behind them: one, or a router's several.
#pragma once

#include "exchange.h"
#include "model-file.h"

struct common_params;
struct server_routes;

namespace dspark_apis {

struct served_model {
    std::string              name;
    std::vector<std::string> aliases;
    std::string              path;
    json                     listing;        // its entry in /v1/models
    int                      n_ctx     = 0;  // 0 if unknown until it is loaded
    bool                     is_loaded = false;
    bool                     is_on_gpu = false;
    bool                     embeds    = false;

    model_file file() const { return read_model_file(path); }

    // --embeddings can be given to a chat model too.
    bool chats() const { return !embeds || !file().is_embedding_model(); }
};

enum class purpose { ANY, CHAT, EMBEDDING };

struct inner_server {
    inner_server(const server_routes & routes, const common_params & params);

    std::vector<served_model> models(const server_http_req & outer) const;

    // By its name or an alias, in any case, and with or without Ollama's ":latest".
    std::optional<served_model> named(const server_http_req & outer, const std::string & name) const;

    // A name that no model has stands for the only one that suits the purpose. Throws a `failure` that names those that
    // do, with this status if the name is unknown.
    served_model chosen(const server_http_req & outer, const json & body, purpose wanted, int status_if_unknown) const;

    const common_params & params;
    const inner_route     chat, completion, embeddings, tokenize, listing, properties;
};

}  // namespace dspark_apis
