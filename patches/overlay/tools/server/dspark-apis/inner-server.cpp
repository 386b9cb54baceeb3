#include "inner-server.h"

#include "errors.h"
#include "server-context.h"

namespace dspark_apis {

namespace {

std::string comparable(std::string name) {
    std::transform(name.begin(), name.end(), name.begin(), [](unsigned char c) { return std::tolower(c); });
    return string_ends_with(name, ":latest") ? name.substr(0, name.rfind(':')) : name;
}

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
        } else if (words[i] == "--embeddings") {
            model.embeds = true;
        }
    }
}

std::optional<served_model> find_named(const std::vector<served_model> & models, const std::string & name) {
    std::optional<served_model> found;
    for (const served_model & model : models) {
        if (model.name == name) {
            return model;
        }
        const auto is_same = [&](const std::string & other) {
            return comparable(other) == comparable(name);
        };
        if (is_same(model.name) || std::any_of(model.aliases.begin(), model.aliases.end(), is_same)) {
            found = model;
        }
    }
    return found;
}

bool suits(const served_model & model, purpose wanted) {
    return wanted == purpose::ANY || (wanted == purpose::CHAT ? model.chats() : model.embeds);
}

}  // namespace

inner_server::inner_server(const server_routes & routes, const common_params & params) :
    params(params),
    chat{ routes.post_chat_completions, params.api_prefix + "/v1/chat/completions" },
    completion{ routes.post_completions_oai, params.api_prefix + "/v1/completions" },
    embeddings{ routes.post_embeddings_oai, params.api_prefix + "/v1/embeddings" },
    tokenize{ routes.post_tokenize, params.api_prefix + "/tokenize" },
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
            model.embeds    = params.embedding;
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
        if (suits(model, wanted)) {
            suited.push_back(model.name);
        }
    }
    if (!found && suited.size() == 1) {
        found = find_named(all, suited.front());
    }
    if (found && suits(*found, wanted)) {
        return *found;
    }

    const std::string remedy =
        !suited.empty() ? "Set 'model' to one of: " + string_join(suited, ", ") + "." :
        wanted == purpose::EMBEDDING ?
                          "Serve an embedding model's GGUF file beside it: `dspark serve MODEL EMBEDDING.gguf`." :
                          "Serve a chat model beside it: `dspark serve MODEL EMBEDDING.gguf`.";
    if (found || (suited.empty() && !all.empty())) {
        const char * what = wanted == purpose::CHAT ? "' is an embedding model, which cannot chat. " :
                                                      "' is a chat model, which gives no embeddings. ";
        throw failure{ error_of(400, "'" + found.value_or(all.front()).name + what + remedy) };
    }
    throw failure{ name.empty() ? error_of(400, "The request names no model. " + remedy) :
                                  error_of(status_if_unknown, "model '" + name + "' not found. " + remedy) };
}

}  // namespace dspark_apis
