#include "errors.h"

#include "server-common.h"

namespace dspark::apis {

namespace {

bool is_context_full(const json & error) {
    return error.value("type", json()) == "exceed_context_size_error";
}

// A router passes its models' errors through here again, so no replacement holds what it replaces.
std::string reworded(std::string message) {
    for (const auto & [theirs, ours] : std::initializer_list<std::pair<const char *, const char *>>{
             { ", try increasing it", ". Shorten it, or raise --ctx."                                    },
             { "Start it with `--",   "Start it with `dspark serve -- --"                                },
             { "Invalid API Key",
              "Invalid API key. Send the one that the server got from --api-key-file or DSPARK_API_KEY." },
    }) {
        string_replace_all(message, theirs, ours);
    }
    if (string_starts_with(message, "model name=") && string_ends_with(message, "failed to load")) {
        message += ". The server's log names the file. If it is missing or damaged, run `dspark serve` again.";
    }
    return message;
}

}  // namespace

json error_of(int status, const std::string & message) {
    const error_type type  = status == 503 ? ERROR_TYPE_UNAVAILABLE :
                             status == 404 ? ERROR_TYPE_NOT_FOUND :
                             status == 501 ? ERROR_TYPE_NOT_SUPPORTED :
                             status >= 500 ? ERROR_TYPE_SERVER :
                                             ERROR_TYPE_INVALID_REQUEST;
    json             error = format_error_response(message, type);
    error["code"]          = status;
    return error;
}

json error_object(const json & error) {
    return json::object({
        { "error", error }
    });
}

int status_of(const json & error) {
    return error.value("code", json()).is_number() ? error.value("code", 0) : is_context_full(error) ? 400 : 500;
}

json with_our_remedies(json error) {
    if (error.value("message", json()).is_string()) {
        error["message"] = reworded(error.at("message"));
    }
    return error;
}

json openai_error(json error) {
    if (is_context_full(error)) {
        error["code"] = "context_length_exceeded";
    }
    return error;
}

// Not just any path with "/api/", which may be the server's --api-prefix.
bool is_ollama_route(const std::string & path) {
    for (const char * name : { "chat", "generate", "embed", "embeddings", "show", "tags", "ps", "version", "pull",
                               "push", "create", "copy", "delete" }) {
        if (string_ends_with(path, std::string("/api/") + name)) {
            return true;
        }
    }
    return path.find("/api/blobs/") != std::string::npos;
}

json anthropic_error(const json & given) {
    json      error  = given;
    const int status = status_of(error);
    if (is_context_full(error)) {  // in the words by which agents know to compact their conversation
        error["message"] = string_format("prompt is too long: %d tokens > %d maximum. Shorten it, or raise --ctx.",
                                         error.value("n_prompt_tokens", 0), error.value("n_ctx", 0));
    }
    const std::map<int, const char *> types = {
        { 401, "authentication_error" },
        { 403, "permission_error"     },
        { 404, "not_found_error"      },
        { 413, "request_too_large"    },
        { 503, "overloaded_error"     },
    };
    error["type"] = types.count(status) ? types.at(status) : status >= 500 ? "api_error" : "invalid_request_error";
    return {
        { "type",  "error" },
        { "error", error   }
    };
}

std::optional<std::string> error_body(const std::string & path,
                                      int                 status,
                                      const std::string & body,
                                      int                 max_body_mib) {
    json error = json::parse_no_throw(body).value("error", json());
    if (status == 413 && max_body_mib > 0) {
        error =
            error_of(status, string_format("The request is larger than %d MiB. To allow more, start the server with "
                                           "`dspark serve -- --max-body MIB`.",
                                           max_body_mib));
    }
    if (!error.value("message", json()).is_string()) {
        return {};
    }
    error = with_our_remedies(error);
    if (path.find("/v1/messages") != std::string::npos) {
        return anthropic_error(error).dump_safe();
    }
    if (is_ollama_route(path)) {
        return error_object(error.at("message")).dump_safe();
    }
    const bool is_openai = string_ends_with(path, "/chat/completions") || string_ends_with(path, "/v1/completions") ||
                           string_ends_with(path, "/responses");
    return error_object(is_openai ? openai_error(error) : error).dump_safe();
}

std::string forbidden_message(bool is_host_allowed, const std::string & host, const std::string & origin) {
    if (!is_host_allowed) {
        return "The Host '" + host + "' is not allowed. Start the server with `--allow-origin http://" + host +
               "`. For a client in Docker, an API key (--api-key-file) is enough.";
    }
    return "Requests from the web page " + (origin.empty() ? "that sent this one" : "'" + origin + "'") +
           " are not allowed. Start the server with `--allow-origin " + (origin.empty() ? "ORIGIN" : origin) + "`.";
}

std::string lost_model_error(const std::string & cause, bool is_in_stream) {
    const json error =
        error_of(500, "The model's process broke off (" + cause + "). The next request starts it again.");
    const std::string body = error_object(error).dump_safe();
    return is_in_stream ? "\n\ndata: " + body + "\n\n" : body;
}

}  // namespace dspark::apis
