// A reply of Anthropic's Messages API, and its events.
#include "dspark/apis/shared/arguments.h"
#include "dspark/apis/shared/errors.h"
#include "dspark/apis/shared/reply.h"

namespace dspark::apis {

namespace {

class messages_writer : public block_reply {
  public:
    using block_reply::block_reply;

    void fail(const json & error) override { send("error", anthropic_error(error)); }

    void keep_alive() override { emit("ping", json::object()); }

  private:
    void emit(const std::string & type, json data) {
        data["type"] = type;
        send(type, data);
    }

    void emit_delta(const std::string & type, const char * key, const std::string & text) {
        emit("content_block_delta", {
                                        { "index", n_closed                            },
                                        { "delta", { { "type", type }, { key, text } } }
        });
    }

    json usage() const {
        return {
            { "input_tokens",                n_prompt - n_cached },
            { "cache_read_input_tokens",     n_cached            },
            { "cache_creation_input_tokens", 0                   },
            { "output_tokens",               n_generated         }
        };
    }

    json block_of(const block & given) const {
        if (given.kind == block::THINKING) {
            return {
                { "type",      "thinking"                                                          },
                { "thinking",  is_thinking_hidden ? "" : given.text                                },
                { "signature", is_thinking_hidden && !given.text.empty() ? sealed(given.text) : "" }
            };
        }
        if (given.kind == block::TEXT) {
            return {
                { "type", "text"     },
                { "text", given.text }
            };
        }
        return {
            { "type",  "tool_use"                     },
            { "id",    given.id                       },
            { "name",  given.called.name              },
            { "input", finished_arguments(given.text) }
        };
    }

    std::string stop_reason() const {
        if (is_cut()) {
            return last_chunk.value("truncated", false) ? "model_context_window_exceeded" : "max_tokens";
        }
        return stop_string(last_chunk) ? "stop_sequence" : finish_reason == "tool_calls" ? "tool_use" : "end_turn";
    }

    void on_start() override {
        whole = {
            { "id",            last_chunk.at("id")    },
            { "type",          "message"              },
            { "role",          "assistant"            },
            { "model",         last_chunk.at("model") },
            { "content",       json::array()          },
            { "stop_reason",   nullptr                },
            { "stop_sequence", nullptr                },
            { "usage",         usage()                },
        };
        emit("message_start", {
                                  { "message", whole }
        });
    }

    void on_open(const block & opened) override {
        emit("content_block_start", {
                                        { "index",         n_closed         },
                                        { "content_block", block_of(opened) }
        });
    }

    void on_add(const block & current, const std::string & text, const json &) override {
        if (current.kind == block::TEXT) {
            emit_delta("text_delta", "text", text);
        } else if (current.kind == block::CALL) {
            emit_delta("input_json_delta", "partial_json", text);
        } else if (!is_thinking_hidden) {
            emit_delta("thinking_delta", "thinking", text);
        }
    }

    void on_close(const block & closed) override {
        const json finished = block_of(closed);
        if (closed.kind == block::THINKING) {
            emit_delta("signature_delta", "signature", finished.at("signature"));
        }
        emit("content_block_stop", {
                                       { "index", n_closed }
        });
        whole["content"].push_back(finished);
    }

    void on_finish() override {
        const auto word        = stop_string(last_chunk);
        whole["stop_reason"]   = stop_reason();
        whole["stop_sequence"] = word ? json(*word) : json();
        whole["usage"]         = usage();
        whole                  = with_notices(whole);

        const json delta = {
            { "stop_reason",   whole.at("stop_reason")   },
            { "stop_sequence", whole.at("stop_sequence") }
        };
        emit("message_delta", with_notices({
                                  { "delta", delta   },
                                  { "usage", usage() }
        }));
        emit("message_stop", with_notices(json::object()));
    }

    const bool is_thinking_hidden = field(asked.original)["thinking"]["display"].text_or("") == "omitted";
};

}  // namespace

std::unique_ptr<reply> messages_reply(request asked) {
    return std::make_unique<messages_writer>(std::move(asked));
}

}  // namespace dspark::apis
