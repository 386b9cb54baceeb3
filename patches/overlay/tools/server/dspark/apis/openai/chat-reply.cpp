// Chat Completions: the server's own reply, corrected where it departs from the specification.
#include "dspark/apis/shared/arguments.h"
#include "dspark/apis/shared/errors.h"
#include "dspark/apis/shared/reply.h"
#include "server-common.h"

namespace dspark::apis {

namespace {

class chat_writer : public reply {
  public:
    using reply::reply;

    void read(json chunk) override {
        id = chunk.value("id", id);
        for (json & choice : chunk.at("choices")) {
            if (choice.contains("logprobs")) {
                choice["logprobs"] = {
                    { "content", logprobs_of(choice) },
                    { "refusal", nullptr             }
                };
            }
            choice.contains("delta") ? correct_delta(choice) : correct_message(choice.at("message"));
            if (choice.at("finish_reason") == "tool_calls") {
                // With several choices, a whole reply has the stop string of the first alone.
                const bool is_stopped   = stop_string(chunk) && (choice.contains("delta") || choice.at("index") == 0);
                choice["finish_reason"] = is_stopped ? "stop" : is_legacy ? "function_call" : "tool_calls";
            }
        }
        if (chunk.at("object") == "chat.completion") {
            whole = std::move(chunk);
        } else if (chunk.at("choices").empty()) {
            add_usage(std::move(chunk));
        } else {
            send("", chunk);
        }
    }

    void finish() override {
        if (!usage_chunk.is_null()) {
            send("", usage_chunk);
        }
        events += "data: [DONE]\n\n";
    }

    void fail(const json & error) override { send("", error_object(openai_error(error))); }

    void keep_alive() override {
        send_empty_chunk(id, "chat.completion.chunk",
                         json::object({
                             { "delta", json::object() }
        }));
    }

  private:
    bool is_custom(const json & call) const {
        return asked.tool_named(call.value("function", json()).value("name", "")).kind == tool::CUSTOM;
    }

    static json as_custom(json call) {
        const json function = call.at("function");
        call.erase("function");
        call["type"]   = "custom";
        call["custom"] = {
            { "name", function.at("name") },
            { "input", custom_input(function.value("arguments", "")) }
        };
        return call;
    }

    void put_calls(json & message, const json & calls) const {
        message.erase("tool_calls");
        if (!calls.empty()) {
            message[is_legacy ? "function_call" : "tool_calls"] =
                is_legacy ? calls.front().value("function", json()) : calls;
        }
    }

    void correct_message(json & message) const {
        json calls = message.value("tool_calls", json::array());
        for (json & call : calls) {
            call = is_custom(call) ? as_custom(call) : call;
        }
        put_calls(message, calls);
    }

    // A custom tool's input has to be taken out of its JSON, so such a call is sent whole, at the end.
    void correct_delta(json & choice) {
        json &                delta    = choice.at("delta");
        const bool            is_first = !held_calls.count(choice.value("index", 0));
        std::map<int, json> & held     = held_calls[choice.value("index", 0)];
        if (is_first) {
            delta["role"] = "assistant";
        }
        json calls = json::array();
        for (const json & call : delta.value("tool_calls", json::array())) {
            const int index = call.value("index", 0);
            if (held.count(index)) {
                json & function = held.at(index).at("function");
                function["arguments"] =
                    function.value("arguments", "") + call.value("function", json()).value("arguments", "");
            } else if (is_custom(call)) {
                held.emplace(index, call);
            } else {
                calls.push_back(call);
            }
        }
        if (!choice.at("finish_reason").is_null()) {
            for (const auto & entry : held) {
                calls.push_back(as_custom(entry.second));
            }
        }
        put_calls(delta, calls);
    }

    // The server sends one such chunk for each choice, and the API has one for all.
    void add_usage(json chunk) {
        if (usage_chunk.is_null()) {
            usage_chunk = std::move(chunk);
            return;
        }
        json &    usage = usage_chunk.at("usage");
        const int more  = chunk.at("usage").value("completion_tokens", 0);
        for (const char * key : { "completion_tokens", "total_tokens" }) {
            usage[key] = usage.value(key, 0) + more;
        }
    }

    const bool                         is_legacy = uses_legacy_functions(asked);
    std::map<int, std::map<int, json>> held_calls;  // by choice, then by call
    json                               usage_chunk;
    std::string                        id;          // empty until the first chunk
};

}  // namespace

std::unique_ptr<reply> chat_reply(request asked) {
    return std::make_unique<chat_writer>(std::move(asked));
}

}  // namespace dspark::apis
