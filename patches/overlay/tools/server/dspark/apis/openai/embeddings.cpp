#include "embeddings.h"

#include "base64.hpp"
#include "common.h"
#include "dspark/apis/shared/errors.h"

namespace dspark::apis {

namespace {

// The first dimensions, as a unit vector again.
std::vector<float> shortened(const json & embedding, const field & dimensions) {
    std::vector<float> values = embedding.get<std::vector<float>>();
    if (dimensions) {
        if (dimensions.integer() < 1 || (size_t) dimensions.integer() > values.size()) {
            dimensions.refuse("must be from 1 to " + std::to_string(values.size()) + " for this model.");
        }
        values.resize(dimensions.integer());
        common_embd_normalize(values.data(), values.data(), values.size(), 2);
    }
    return values;
}

// The server takes a text that exceeds a batch for a fault of its own, and advises a flag that cannot help.
json pooled(const inner_route & route, const server_http_req & outer, const json & body) {
    try {
        return route.ask(outer, body);
    } catch (failure & thrown) {
        const std::string message = thrown.error.value("message", "");
        if (const size_t end = message.find(" is too large to process"); end != std::string::npos) {
            thrown.error =
                error_of(400, "The " + message.substr(0, end) + " is longer than this model's context. Split it.");
        }
        throw;
    }
}

// Ollama embeds the start of a text that is too long, unless told not to.
class truncation {
  public:
    truncation(const inner_server & server, const server_http_req & outer, const served_model & model) :
        server(server),
        outer(outer),
        model(model) {}

    json fitted(const std::string & text) {
        constexpr size_t MOST_ADDED_TOKENS = 8;
        if (text.size() + MOST_ADDED_TOKENS < (size_t) model.n_ctx) {
            return text;
        }
        std::vector<int> tokens = tokenized(text);
        if (!limit) {  // now the model is loaded, and its context is known. A causal one keeps a cell free.
            limit = server.named(outer, model.name).value_or(model).n_ctx -
                    (model.file().model_field("attention.causal") != false);
            frame = tokenized("");
        }
        if (limit > 0 && tokens.size() > (size_t) limit) {
            const bool has_end_mark = !frame.empty() && frame.back() == tokens.back();
            tokens.resize(limit);
            tokens.back() = has_end_mark ? frame.back() : tokens.back();
            left_out.insert("input beyond " + std::to_string(limit) + " tokens");
        }
        return tokens;
    }

    std::set<std::string> left_out;

  private:
    std::vector<int> tokenized(const std::string & text) const {
        const json body = {
            { "model",       model.name },
            { "content",     text       },
            { "add_special", true       }
        };
        return server.tokenize.ask(outer, body).at("tokens").get<std::vector<int>>();
    }

    const inner_server &    server;
    const server_http_req & outer;
    const served_model &    model;
    int                     limit = 0;
    std::vector<int>        frame;  // what the tokenizer puts around any text
};

struct embedded_texts {
    json                  vectors  = json::array();
    int                   n_tokens = 0;
    std::set<std::string> left_out;
};

embedded_texts embed_for_ollama(const inner_server &    server,
                                const server_http_req & outer,
                                const json &            given,
                                const char *            key) {
    const field        body(given);
    const field        input = body[key];
    const served_model model = server.chosen(outer, given, purpose::EMBEDDING, 404);
    truncation         cutter(server, outer, model);

    json texts = json::array();
    if (!input.is_text() || !input.is_unused()) {
        for (const field & text : input.is_text() ? std::vector<field>{ input } : input.items()) {
            texts.push_back(!body["truncate"] || body["truncate"].is_true() ? cutter.fitted(text.text()) :
                                                                              json(text.text()));
        }
    }
    embedded_texts result;
    if (!texts.empty()) {
        const json answer = pooled(server.embeddings, outer,
                                   {
                                       { "model", model.name },
                                       { "input", texts      }
        });
        for (const json & entry : answer.at("data")) {
            result.vectors.push_back(shortened(entry.at("embedding"), body["dimensions"]));
        }
        result.n_tokens = answer.at("usage").value("prompt_tokens", 0);
    }
    result.left_out = cutter.left_out;
    return result;
}

}  // namespace

server_http_res_ptr openai_embeddings(const inner_server & server, const server_http_req & outer) {
    const json  given = json::parse(outer.body);
    const field body(given);
    const bool is_packed = body["encoding_format"] && body["encoding_format"].one_of({ "float", "base64" }) == "base64";

    json asked     = body.members();
    asked["model"] = server.chosen(outer, given, purpose::EMBEDDING, 400).name;
    asked.erase("encoding_format");
    json answer = pooled(server.embeddings, outer, asked);
    if (answer.contains("data")) {  // with `content` for `input`, the answer has llama.cpp's own form
        for (json & entry : answer.at("data")) {
            const std::vector<float> values = shortened(entry.at("embedding"), body["dimensions"]);
            entry["embedding"] = is_packed ?
                                     json(base64::encode((const char *) values.data(), values.size() * sizeof(float))) :
                                     json(values);
        }
    }
    return json_response(answer);
}

server_http_res_ptr ranked_documents(const inner_server & server, const server_http_req & outer) {
    const json given = json::parse(outer.body);
    json       asked = field(given).members();
    asked["model"]   = server.chosen(outer, given, purpose::RANKING, 400).name;
    return json_response(pooled(server.rerank, outer, asked));
}

server_http_res_ptr ollama_embed(const inner_server & server, const server_http_req & outer) {
    const int64_t        start    = ggml_time_us();
    const json           given    = json::parse(outer.body);
    const embedded_texts result   = embed_for_ollama(server, outer, given, "input");
    server_http_res_ptr  response = json_response({
        { "model",             field(given)["model"].text_or("") },
        { "embeddings",        result.vectors                    },
        { "total_duration",    (ggml_time_us() - start) * 1000   },
        { "prompt_eval_count", result.n_tokens                   },
    });
    warn_of(result.left_out, *response);
    return response;
}

server_http_res_ptr ollama_embeddings(const inner_server & server, const server_http_req & outer) {
    const json given = json::parse(outer.body);
    field(given)["prompt"].text_or("");  // one text, never a list
    const embedded_texts result   = embed_for_ollama(server, outer, given, "prompt");
    server_http_res_ptr  response = json_response({
        { "embedding", result.vectors.empty() ? json::array() : result.vectors.front() }
    });
    warn_of(result.left_out, *response);
    return response;
}

}  // namespace dspark::apis
