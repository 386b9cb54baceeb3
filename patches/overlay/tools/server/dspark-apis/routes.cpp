#include "routes.h"

#include "errors.h"
#include "reply.h"
#include "server-context.h"
#include "server-http.h"

#include <atomic>

namespace dspark_apis {

namespace {

using handler = server_http_context::handler_t;
using reader  = request (*)(const json &);
using writer  = std::unique_ptr<reply> (*)(request);

std::atomic<bool> is_stopping = false;

json interruption() {
    return is_stopping ? error_of(503, "The server is shutting down.") : error_of(500, "The reply broke off.");
}

// One call of an inner route, which may be in this process or behind the router's proxy.
class exchange : public server_http_res {
  public:
    exchange(const handler & route, const server_http_req & outer, const std::string & path, std::string body) :
        should_stop([&is_gone = outer.should_stop] { return is_stopping || is_gone(); }),
        inner_request{
            outer.params, outer.headers, path, outer.query_string, std::move(body), outer.files, should_stop
        },
        inner(route(inner_request)) {
        status       = inner->status;
        headers      = inner->headers;
        content_type = inner->content_type;
    }

    void on_complete() override { inner->on_complete(); }

    void pass_on() {
        if (!has_events()) {
            take_body();
            return;
        }
        next = [this](std::string & out) {
            const bool has_more = inner->next(out);
            if (is_stopping) {
                out += "\n\ndata: " + error_text(interruption()) + "\n\n";
            }
            return has_more && !is_stopping;
        };
    }

    void translate(std::unique_ptr<reply> given, bool is_streamed) {
        translator = std::move(given);
        if (!has_events()) {
            if (take_body()) {
                translator->read(json::parse(data));
                data = translator->whole.dump_safe();
            }
        } else if (is_streamed) {
            next = [this](std::string & out) {
                return step(out);
            };
        } else {
            for (std::string unsent; step(unsent);) {
            }
            content_type = server_http_res().content_type;
            failure.is_null() ? void(data = translator->whole.dump_safe()) : answer(failure);
        }
    }

  private:
    static std::string error_text(const json & error) {
        return json::object({
                                { "error", error }
        })
            .dump_safe();
    }

    bool has_events() const {
        return status == 200 && inner->is_stream() && string_starts_with(content_type, "text/event-stream");
    }

    void answer(const json & error) {
        status = json_value(error, "code", 500);
        data   = error_text(error);
    }

    // The proxy streams whole answers too. True if this one is a success.
    bool take_body() {
        data = std::move(inner->data);
        for (bool has_more = inner->is_stream(); has_more;) {
            std::string piece;
            has_more = inner->next(piece);
            data += piece;
        }
        if (data.empty() || (inner->is_stream() && json::parse_no_throw(data).is_discarded())) {
            answer(interruption());
        }
        return status == 200;
    }

    // Translates what the inner stream has next. False once the reply has ended, in whatever way.
    bool step(std::string & out) {
        std::string piece;
        const bool  has_more = inner->next(piece);
        unread += piece;
        out.clear();
        try {
            for (size_t end; !is_done && failure.is_null() && (end = unread.find('\n')) != std::string::npos;) {
                read_line(unread.substr(0, end), out);
                unread.erase(0, end + 1);
            }
        } catch (const std::exception & error) {
            failure = error_of(500, error.what());
        }
        if (!is_done && failure.is_null() && (!has_more || is_stopping)) {
            failure = interruption();
        }
        if (!failure.is_null()) {
            translator->fail(failure);
        }
        out += translator->take_events();
        return !is_done && failure.is_null();
    }

    void read_line(const std::string & line, std::string & out) {
        const std::string_view prefix = "data: ";
        if (line == ":") {  // keeps the connection alive
            out += ":\n\n";
        } else if (line == "data: [DONE]") {
            translator->finish();
            is_done = true;
        } else if (string_starts_with(line, prefix)) {
            json chunk = json::parse_no_throw(line.substr(prefix.size()));
            if (chunk.contains("error")) {
                failure = chunk.at("error");
            } else if (chunk.is_object()) {  // a crash can leave half a line before its error
                translator->read(std::move(chunk));
            }
        }
    }

    // Each of these three refers to the one before it.
    const std::function<bool()> should_stop;
    const server_http_req       inner_request;
    const server_http_res_ptr   inner;

    std::unique_ptr<reply> translator;
    std::string            unread;
    json                   failure;
    bool                   is_done = false;
};

// A block_reply is built from a stream, whose first chunk has the prompt's size and whose last has the reply's.
void ask_for_stream(request & asked) {
    if (const field n = field(asked.chat)["n"]; n && n.integer() != 1) {
        n.refuse("must be 1: this API has no place for more replies.");
    }
    asked.chat["stream"]          = true;
    asked.chat["return_progress"] = true;
    asked.chat["stream_options"]  = json::object({
        { "include_usage", true }
    });
}

void warn_of(const std::set<std::string> & left_out, server_http_res & response) {
    if (!left_out.empty()) {
        std::string names = string_join(std::vector<std::string>(left_out.begin(), left_out.end()), ", ");
        names.erase(std::remove_if(names.begin(), names.end(), [](char c) { return c < ' ' || c > '~'; }), names.end());
        LOG_WRN("left out of a request, as only its vendor's servers can use it: %s\n", names.c_str());
        response.headers["X-Dspark-Left-Out"] = names;
    }
}

// Without a writer, the inner answer goes out as it is.
handler translating(const handler & route, const std::string & path, reader read, writer write) {
    return [=](const server_http_req & outer) -> server_http_res_ptr {
        try {
            request    asked       = read(json::parse(outer.body));
            const bool is_streamed = json_value(asked.chat, "stream", false);
            const auto left_out    = asked.left_out;
            if (write && write != chat_reply) {
                ask_for_stream(asked);
            }
            std::string body       = asked.chat.dump_safe();
            auto        translator = write ? write(std::move(asked)) : nullptr;
            auto        response   = std::make_unique<exchange>(route, outer, path, std::move(body));
            translator ? response->translate(std::move(translator), is_streamed) : response->pass_on();
            warn_of(left_out, *response);
            return response;
        } catch (const refusal & refused) {
            json error       = error_of(400, refused.what());
            error["param"]   = refused.path;
            auto response    = std::make_unique<server_http_res>();
            response->status = 400;
            response->data   = json::object({
                                              { "error", error }
            })
                                 .dump_safe();
            return response;
        }
    };
}

handler stoppable(const handler & route) {
    return [=](const server_http_req & outer) -> server_http_res_ptr {
        auto response = std::make_unique<exchange>(route, outer, outer.path, outer.body);
        response->pass_on();
        return response;
    };
}

}  // namespace

void wrap_routes(server_routes & routes, const std::string & path_prefix) {
    const auto replying = [chat = routes.post_chat_completions, path = path_prefix + "/v1/chat/completions"](
                              reader read, writer write) {
        return translating(chat, path, read, write);
    };
    const auto counting = [count = routes.post_chat_completions_tok,
                           path  = path_prefix + "/v1/chat/completions/input_tokens"](reader read) {
        return translating(count, path, read, nullptr);
    };
    routes.post_chat_completions       = replying(read_chat, chat_reply);
    routes.post_responses_oai          = replying(read_responses, responses_reply);
    routes.post_anthropic_messages     = replying(read_messages, messages_reply);
    routes.post_chat_completions_tok   = counting(read_chat);
    routes.post_responses_tok_oai      = counting(read_responses);
    routes.post_anthropic_count_tokens = counting(read_messages);
    routes.post_apply_template =
        translating(routes.post_apply_template, path_prefix + "/apply-template", read_chat, nullptr);

    for (handler * route : { &routes.post_completions, &routes.post_completions_oai, &routes.post_infill,
                             &routes.post_embeddings, &routes.post_embeddings_oai, &routes.post_rerank }) {
        *route = stoppable(*route);
    }
}

void stop_replies() {
    is_stopping = true;
}

}  // namespace dspark_apis
