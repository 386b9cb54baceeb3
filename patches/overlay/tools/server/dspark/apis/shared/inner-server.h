// The routes that ours translate to, and the models behind them: one, or a router's several.
#pragma once

#include "exchange.h"
#include "model-file.h"

struct common_params;
struct server_routes;

namespace dspark::apis {

enum class purpose { ANY, CHAT, EMBEDDING, RANKING };

struct served_model {
    std::string              name;
    std::vector<std::string> aliases;
    std::string              path;
    std::string              argument;       // for `dspark serve`, if the server was told
    json                     listing;        // its entry in /v1/models
    int                      n_ctx     = 0;  // 0 if unknown until it is loaded
    bool                     is_loaded = false;
    bool                     is_on_gpu = false;

    // What its flags ask for, whatever the file is good for.
    bool has_embedding_flag = false;
    bool has_ranking_flag   = false;

    model_file file() const { return read_model_file(path); }

    bool suits(purpose wanted) const;
};

struct inner_server {
    inner_server(const server_routes & routes, const common_params & params);

    std::vector<served_model> models(const server_http_req & outer) const;

    // By its name or an alias.
    std::optional<served_model> named(const server_http_req & outer, const std::string & name) const;

    // A name that no model has stands for the only one that suits the purpose. Throws a `failure` that names those that
    // do, with this status if the name is unknown.
    served_model chosen(const server_http_req & outer, const json & body, purpose wanted, int status_if_unknown) const;

    const common_params & params;
    const inner_route     chat, completion, embeddings, rerank, tokenize, detokenize, listing, properties;
};

}  // namespace dspark::apis
