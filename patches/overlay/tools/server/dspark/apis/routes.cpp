#include "routes.h"

#include "dspark/apis/ollama/ollama.h"
#include "dspark/apis/openai/completions.h"
#include "dspark/apis/openai/embeddings.h"
#include "dspark/apis/shared/errors.h"
#include "page.h"
#include "server-context.h"
#include "server-stream.h"

namespace dspark::apis {

namespace {

using reader = request (*)(const json &);
using writer = std::unique_ptr<reply> (*)(request);
using action = std::function<server_http_res_ptr(const inner_server &, const server_http_req &)>;

// Apps compare this with the first release of Ollama that had what they need, such as tool calls in a stream.
constexpr const char * OLLAMA_VERSION = "0.14.0";

// A block_reply is built from a stream, whose first chunk has the prompt's size and whose last has the reply's.
void ask_for_stream(request & asked) {
    if (const field n = field(asked.chat)["n"]; n && n.integer() != 1) {
        n.refuse("must be 1: this API has no place for more replies.");
    }
    if (asked.n_top_logprobs >= 0 && asked.chat.contains("tools")) {
        field(asked.chat)["tools"].refuse("cannot be offered together with logprobs or top_logprobs in this API.");
    }
    asked.chat["stream"]          = true;
    asked.chat["return_progress"] = true;
    asked.chat["stream_options"]  = json::object({
        { "include_usage", true }
    });
}

// The chat app offers these with every message, which would lock out a model whose template has no tools.
void leave_out_tools_of_app(request & asked) {
    const std::set<std::string> built_in = { "get_datetime", "get_info", "run_javascript", "search_chats" };

    json kept = json::array();
    for (const json & offered : asked.chat.value("tools", json::array())) {
        const std::string name = offered.at("function").at("name");
        built_in.count(name) ? void(asked.left_out.insert(name)) : kept.push_back(offered);
    }
    asked.chat["tools"] = kept;
}

// Without a writer, the inner answer goes out as it is.
server_http_res_ptr translated(const inner_server &    server,
                               const server_http_req & outer,
                               const inner_route &     route,
                               request                 asked,
                               writer                  write) {
    const bool is_streamed = json_value(asked.chat, "stream", false);
    const int  patience    = json_value(asked.chat, "sse_ping_interval", server.params.sse_ping_interval);

    const served_model model = server.chosen(outer, asked.chat, purpose::CHAT, is_ollama_route(outer.path) ? 404 : 400);
    asked.chat["model"]      = model.name;
    if (write == chat_reply) {
        // The chat app names its conversation, except when it only fills the cache.
        const bool is_resumable = is_streamed && !server_stream_conv_id_from_headers(outer.headers).empty();
        const bool is_from_app  = is_resumable || field(asked.chat)["n_predict"].value() == 0;
        if (is_from_app && server.params.chat_template.empty() && !model.file().template_mentions("tools")) {
            leave_out_tools_of_app(asked);
        }
        write = is_resumable ? nullptr : write;  // it resumes from a count of the inner route's bytes
    }
    const auto left_out = asked.left_out;
    if (write && write != chat_reply) {
        ask_for_stream(asked);
    }
    auto response = std::make_unique<exchange>(route, outer, asked.chat.dump_safe());
    if (!write) {
        response->pass_on();
    } else if (is_streamed) {
        response->translate_stream(write(std::move(asked)), patience);
    } else {
        response->translate_whole(write(std::move(asked)));
    }
    warn_of(left_out, *response);
    return response;
}

action translating(const inner_route & route, reader read, writer write) {
    return [=](const inner_server & server, const server_http_req & outer) {
        return translated(server, outer, route, read(json::parse(outer.body)), write);
    };
}

// For llama.cpp's own routes.
action passing_on(const handler & route, purpose wanted) {
    return [=](const inner_server & server, const server_http_req & outer) -> server_http_res_ptr {
        const json given = json::parse(outer.body);
        json       asked = field(given).object();
        asked["model"]   = server.chosen(outer, given, wanted, 400).name;

        auto response = std::make_unique<exchange>(inner_route{ route, outer.path }, outer, asked.dump_safe());
        response->pass_on();
        return response;
    };
}

// With nothing to answer, an app asks Ollama to load the model, or with a `keep_alive` of 0 to unload it.
server_http_res_ptr ollama_load(const inner_server &    server,
                                const server_http_req & outer,
                                const json &            body,
                                json                    line) {
    const std::string name       = server.chosen(outer, body, purpose::ANY, 404).name;
    const json        keep_alive = field(body)["keep_alive"].value();
    const bool        is_unload  = keep_alive == 0 || keep_alive == "0" || keep_alive == "0s" || keep_alive == "0m";
    if (!is_unload) {
        server.tokenize.ask(outer, {
                                       { "model",   name },
                                       { "content", ""   }
        });
    }
    line["model"]       = field(body)["model"].text_or(name);
    line["created_at"]  = ollama_time(std::time(nullptr));
    line["done"]        = true;
    line["done_reason"] = is_unload ? "stop" : "load";

    server_http_res_ptr response = json_line(line);
    warn_of(is_unload ? std::set<std::string>{ "keep_alive" } : std::set<std::string>{}, *response);
    return response;
}

server_http_res_ptr ollama_chat(const inner_server & server, const server_http_req & outer) {
    const json body = json::parse(outer.body);
    if (field(body)["messages"].items().empty()) {
        return ollama_load(server, outer, body,
                           {
                               { "message", { { "role", "assistant" }, { "content", "" } } }
        });
    }
    return translated(server, outer, server.chat, read_ollama_chat(body), ollama_chat_reply);
}

server_http_res_ptr ollama_generate(const inner_server & server, const server_http_req & outer) {
    const json body = json::parse(outer.body);
    if (field(body)["prompt"].text_or("").empty() && field(body)["images"].is_unused()) {
        return ollama_load(server, outer, body,
                           {
                               { "response", "" }
        });
    }
    const inner_route & route = field(body)["raw"].is_true() ? server.completion : server.chat;
    return translated(server, outer, route, read_ollama_generate(body), ollama_generate_reply);
}

server_http_res_ptr ollama_version(const inner_server &, const server_http_req &) {
    return json_response({
        { "version", OLLAMA_VERSION }
    });
}

server_http_res_ptr not_offered(const inner_server &, const server_http_req &) {
    throw failure{ error_of(
        501,
        "Pushing, creating, copying and deleting models are not offered by this server. It has the models that "
        "`dspark serve` was given, and `dspark fetch` and `dspark rm` manage their files.") };
}

// A name may have a slash, which a parameter of a path cannot.
server_http_res_ptr one_model(const inner_server & server, const server_http_req & outer) {
    const std::string name = outer.path.substr(server.listing.path.size() + 1);
    if (const auto model = server.named(outer, name)) {
        return json_response(model->listing);
    }
    throw failure{ error_of(404, "model '" + name + "' not found. /v1/models lists those that are served.") };
}

// Anyone may ask for this page, and also while the model loads.
server_http_res_ptr page(const inner_server & server, const server_http_req & outer, const server_http_context & http) {
    const char * reason = !server.params.api_keys.empty() ?
                              "This server needs an API key. With it, /v1/models lists the models." :
                          !http.is_ready ? "The model is loading. Reload this page in a moment." :
                                           "";
    const auto   models = *reason ? std::vector<served_model>() : server.models(outer);

    std::string host = "localhost:" + std::to_string(http.port);
    for (const auto & [name, value] : outer.headers) {
        host = name == "Host" || name == "host" ? value : host;
    }
    auto response          = std::make_unique<server_http_res>();
    response->content_type = "text/html; charset=utf-8";
    response->data =
        start_page((http.is_ssl ? "https://" : "http://") + host + http.path_prefix, http.port, models, reason);
    return response;
}

}  // namespace

void set_up_routes(server_http_context & http, server_routes & routes, const common_params & params, catcher catching) {
    const auto server  = std::make_shared<const inner_server>(routes, params);
    const auto serving = [server](const action & act) -> handler {
        return [server, act](const server_http_req & outer) {
            json error;
            try {
                return act(*server, outer);
            } catch (const refusal & refused) {
                error          = error_of(400, refused.what());
                error["param"] = refused.path;
            } catch (const failure & thrown) {
                error = thrown.error;
            }
            return json_response(error_object(error), status_of(error));
        };
    };

    const inner_route count{ routes.post_chat_completions_tok, server->chat.path + "/input_tokens" };
    const inner_route render{ routes.post_apply_template, http.path_prefix + "/apply-template" };
    routes.post_chat_completions       = serving(translating(server->chat, read_chat, chat_reply));
    routes.post_responses_oai          = serving(translating(server->chat, read_responses, responses_reply));
    routes.post_anthropic_messages     = serving(translating(server->chat, read_messages, messages_reply));
    routes.post_chat_completions_tok   = serving(translating(count, read_chat, nullptr));
    routes.post_responses_tok_oai      = serving(translating(count, read_responses, nullptr));
    routes.post_anthropic_count_tokens = serving(translating(count, read_messages, nullptr));
    routes.post_apply_template         = serving(translating(render, read_chat, nullptr));
    routes.post_embeddings_oai         = serving(openai_embeddings);
    routes.post_completions_oai        = serving(openai_completions);
    routes.post_rerank                 = serving(ranked_documents);
    routes.post_completions            = serving(passing_on(routes.post_completions, purpose::CHAT));
    routes.post_infill                 = serving(passing_on(routes.post_infill, purpose::CHAT));
    routes.post_embeddings             = serving(passing_on(routes.post_embeddings, purpose::EMBEDDING));

    const auto own = [&](const action & act) {
        return catching(serving(act));
    };
    http.get("/", own([&http](const inner_server & inner, const server_http_req & outer) {
                 return page(inner, outer, http);
             }));
    http.get("/v1/models/.{1,256}", own(one_model));

    http.post("/api/chat", own(ollama_chat));
    http.post("/api/generate", own(ollama_generate));
    http.post("/api/embed", own(ollama_embed));
    http.post("/api/embeddings", own(ollama_embeddings));
    http.post("/api/show", own(ollama_show));
    http.post("/api/pull", own(ollama_pull));
    http.get("/api/tags", own(ollama_tags));
    http.get("/api/ps", own(ollama_ps));
    http.get("/api/version", own(ollama_version));
    for (const char * path : { "/api/push", "/api/create", "/api/copy", "/api/blobs/:digest" }) {
        http.post(path, own(not_offered));
    }
    http.del("/api/delete", own(not_offered));
}

}  // namespace dspark::apis
