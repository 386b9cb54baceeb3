#include "inner-server.h"

#include "dspark/options/flags.h"
#include "errors.h"
#include "names.h"
#include "server-context.h"

namespace dspark::apis {

namespace {

// A router tells of a model by the command line that would start it.
void read_command(const std::vector<std::string> & words, served_model & model) {
    for (size_t i = 0; i < words.size(); ++i) {
        const std::string value = i + 1 < words.size() ? words[i + 1] : "";
        if (words[i] == "--model") {
            model.path = value;
        } else if (words[i] == "--ctx-size" && !model.n_ctx) {
            const int trained = model.listing.value("context_length", 0);
            model.n_ctx       = std::min(std::atoi(value.c_str()), trained ? trained : INT32_MAX);
        } else if (words[i] == "--device") {
            model.is_on_gpu = value != "none";
        } else if (words[i] == "--model-argument") {
            model.argument = value;
        } else if (words[i] == "--embeddings") {
            model.has_embedding_flag = true;
        } else if (words[i] == "--reranking") {
            model.has_embedding_flag = model.has_ranking_flag = true;
        } else if (words[i] == "--pooling") {
            model.has_ranking_flag = value == "rank";
        }
    }
}

std::optional<served_model> find_named(const std::vector<served_model> & models, const std::string & name) {
    std::map<std::string, const served_model *> known;
    for (const served_model & model : models) {
        known[model.name] = &model;
        for (const std::string & alias : model.aliases) {
            known.emplace(alias, &model);
        }
    }
    const auto found = find_by_name(known, name);
    return found == known.end() ? std::nullopt : std::optional(*found->second);
}

std::string why_unsuited(const served_model & model, purpose wanted) {
    const char * kind = model.suits(purpose::CHAT)      ? "a chat model" :
                        model.suits(purpose::EMBEDDING) ? "an embedding model" :
                        model.suits(purpose::RANKING)   ? "a reranker" :
                                                          nullptr;
    if (!kind) {
        return "'" + model.name + "' was started with flags for " +
               (model.has_ranking_flag ? "reranking" : "embeddings") +
               " that do not fit it. Run `dspark serve` without them: it gives each model the flags that it needs.";
    }
    const char * lack = wanted == purpose::CHAT      ? "cannot chat" :
                        wanted == purpose::EMBEDDING ? "gives no embeddings" :
                                                       "cannot rank documents";
    return "'" + model.name + "' is " + kind + ", which " + lack + ".";
}

const char * how_to_serve(purpose wanted) {
    switch (wanted) {
        case purpose::EMBEDDING:
            return "Serve an embedding model's GGUF file beside it: `dspark serve MODEL EMBEDDING.gguf`.";
        case purpose::RANKING:
            return "Serve a reranker model's GGUF file beside it: `dspark serve MODEL RERANKER.gguf`.";
        default:
            return "Serve a chat model beside it: `dspark serve MODEL OTHER.gguf`.";
    }
}

}  // namespace

// Pooling by rank leaves one score where a vector or the logits would be, and only a reranker's means anything.
bool served_model::suits(purpose wanted) const {
    switch (wanted) {
        case purpose::CHAT:  // --embeddings can be given to a chat model too
            return !has_embedding_flag || (suits(purpose::EMBEDDING) && !file().is_embedding_model());
        case purpose::EMBEDDING:
            return has_embedding_flag && !has_ranking_flag && !file().pools_by_rank();
        case purpose::RANKING:
            return has_embedding_flag && has_ranking_flag && (file().pools_by_rank() || file().has_classifier);
        default:
            return true;
    }
}

inner_server::inner_server(const server_routes & routes, const common_params & params) :
    params(params),
    chat{ routes.post_chat_completions, params.api_prefix + "/v1/chat/completions" },
    completion{ routes.post_completions_oai, params.api_prefix + "/v1/completions" },
    embeddings{ routes.post_embeddings_oai, params.api_prefix + "/v1/embeddings" },
    rerank{ routes.post_rerank, params.api_prefix + "/v1/rerank" },
    tokenize{ routes.post_tokenize, params.api_prefix + "/tokenize" },
    detokenize{ routes.post_detokenize, params.api_prefix + "/detokenize" },
    listing{ routes.get_models, params.api_prefix + "/v1/models" },
    properties{ routes.get_props, params.api_prefix + "/props" } {}

std::vector<served_model> inner_server::models(const server_http_req & outer) const {
    const server_http_req     plain{ {}, {}, outer.path, "", "", {}, outer.should_stop };
    const json                listed = listing.ask(plain, json());
    std::vector<served_model> found;
    for (const json & entry : listed.at("data")) {
        served_model model;
        model.name    = entry.value("id", "");
        model.aliases = entry.value("aliases", std::vector<std::string>());
        model.listing = entry;
        model.n_ctx   = entry.value("meta", json()).value("n_ctx", 0);
        if (entry.contains("status")) {
            model.is_loaded = entry.at("status").at("value") == "loaded";
            read_command(entry.at("status").at("args").get<std::vector<std::string>>(), model);
        } else {
            model.path      = params.model.path;
            model.is_loaded = params.sleep_idle_seconds < 0 || properties.ask(plain, json()).at("is_sleeping") == false;
            model.is_on_gpu = !params.devices.empty() && params.devices.front();
            model.argument  = given_model_flags().argument;

            model.has_embedding_flag = params.embedding;
            model.has_ranking_flag   = params.pooling_type == LLAMA_POOLING_TYPE_RANK;
        }
        found.push_back(std::move(model));
    }
    return found;
}

std::optional<served_model> inner_server::named(const server_http_req & outer, const std::string & name) const {
    return find_named(models(outer), name);
}

served_model inner_server::chosen(const server_http_req & outer,
                                  const json &            body,
                                  purpose                 wanted,
                                  int                     status_if_unknown) const {
    const field               given = field(body)["model"];
    const std::string         name  = given.is_text() ? given.text() : "";
    std::vector<served_model> all   = models(outer);
    auto                      found = all.size() == 1 ? all.front() : find_named(all, name);

    std::vector<std::string> suited;
    for (const served_model & model : all) {
        if (model.suits(wanted)) {
            suited.push_back(model.name);
        }
    }
    if (!found && suited.size() == 1) {
        found = find_named(all, suited.front());
    }
    if (found && found->suits(wanted)) {
        return *found;
    }

    const std::string remedy =
        suited.empty() ? how_to_serve(wanted) : "Set 'model' to one of: " + string_join(suited, ", ") + ".";
    if (found || (suited.empty() && !all.empty())) {
        throw failure{ error_of(400, why_unsuited(found.value_or(all.front()), wanted) + " " + remedy) };
    }
    throw failure{ name.empty() ? error_of(400, "The request names no model. " + remedy) :
                                  error_of(status_if_unknown, "model '" + name + "' not found. " + remedy) };
}

}  // namespace dspark::apis
