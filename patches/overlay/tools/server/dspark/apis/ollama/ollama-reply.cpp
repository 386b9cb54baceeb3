// A reply of Ollama's /api/chat or /api/generate. Its stream has one JSON object a line.
#include "ollama.h"
#include "server-common.h"

#include <mutex>

namespace dspark::apis {

namespace {

class ollama_writer : public block_reply {
  public:
    ollama_writer(request given, bool is_chat) : block_reply(std::move(given)), is_chat(is_chat) {}

    void fail(const json & error) override {
        send_line({
            { "error", error.value("message", "The reply broke off.") }
        });
    }

    void keep_alive() override { send_line(line_of({})); }

    const char * stream_type() const override { return "application/x-ndjson"; }

  private:
    struct piece {
        std::string text;
        std::string thinking;
        json        calls    = json::array();
        json        logprobs = json::array();
    };

    void send_line(const json & line) { events += line.dump_safe() + "\n"; }

    json line_of(const piece & said) const {
        json line = {
            { "model", json_value(asked.original, "model", asked.chat.value("model", "")) },
            { "created_at", ollama_time(std::time(nullptr)) },
        };
        if (is_chat) {
            line["message"] = json::object({
                { "role", "assistant" }
            });
        }
        json & message                            = is_chat ? line.at("message") : line;
        message[is_chat ? "content" : "response"] = said.text;
        if (!said.thinking.empty()) {
            message["thinking"] = said.thinking;
        }
        if (!said.calls.empty()) {
            message["tool_calls"] = said.calls;
        }
        if (!said.logprobs.empty()) {
            line["logprobs"] = said.logprobs;
        }
        line["done"] = false;
        return line;
    }

    void say(const piece & more) {
        all.text += more.text;
        all.thinking += more.thinking;
        all.calls.insert(more.calls);
        all.logprobs.insert(more.logprobs);
        send_line(line_of(more));
    }

    void on_start() override {}

    void on_open(const block &) override {}

    void on_add(const block & current, const std::string & text, const json & logprobs) override {
        if (current.kind != block::CALL) {
            piece more;
            (current.kind == block::TEXT ? more.text : more.thinking) = text;
            more.logprobs                                             = logprobs;
            say(more);
        }
    }

    // Arguments are an object here, so a call goes out whole. One that a limit cut off would look complete, and be run.
    void on_close(const block & closed) override {
        if (closed.kind == block::CALL && !closed.is_cut) {
            const json function = {
                { "index",     all.calls.size()         },
                { "name",      closed.called.name       },
                { "arguments", json::parse(closed.text) },
            };
            piece more;
            more.calls.push_back({
                { "id",       closed.id },
                { "function", function  }
            });
            say(more);
        }
    }

    json last_line(const piece & said) const {
        const json timings     = last_chunk.value("timings", json());
        const auto nanoseconds = [&](const char * key) {
            return (int64_t) (timings.value(key, 0.0) * 1e6);
        };
        const int64_t total = (ggml_time_us() - start_us) * 1000;

        json line              = line_of(said);
        line["done"]           = true;
        line["done_reason"]    = is_cut() ? "length" : "stop";
        line["total_duration"] = total;
        line["load_duration"]  = std::max<int64_t>(0, total - nanoseconds("prompt_ms") - nanoseconds("predicted_ms"));
        line["prompt_eval_count"]    = n_prompt;
        line["prompt_eval_duration"] = nanoseconds("prompt_ms");
        line["eval_count"]           = n_generated;
        line["eval_duration"]        = nanoseconds("predicted_ms");
        if (!is_chat && asked.chat.contains("messages")) {
            json messages = asked.chat.at("messages");
            for (json & message : messages) {  // an image is for its own turn
                message["content"] = message.at("content").is_string() ?
                                         message.at("content") :
                                         json(message.at("content").front().value("text", ""));
            }
            messages.push_back({
                { "role",    "assistant" },
                { "content", all.text    }
            });
            line["context"] = context_of(messages);
        }
        return with_notices(line);
    }

    void on_finish() override {
        send_line(last_line({}));
        whole = last_line(all);
    }

    const bool    is_chat;
    const int64_t start_us = ggml_time_us();
    piece         all;
};

}  // namespace

std::string ollama_time(std::time_t time) {
    static std::mutex                 mutex;  // gmtime has one buffer
    const std::lock_guard<std::mutex> lock(mutex);

    char text[32];
    return std::string(text, std::strftime(text, sizeof(text), "%Y-%m-%dT%H:%M:%SZ", std::gmtime(&time)));
}

std::unique_ptr<reply> ollama_chat_reply(request asked) {
    return std::make_unique<ollama_writer>(std::move(asked), true);
}

std::unique_ptr<reply> ollama_generate_reply(request asked) {
    return std::make_unique<ollama_writer>(std::move(asked), false);
}

}  // namespace dspark::apis
