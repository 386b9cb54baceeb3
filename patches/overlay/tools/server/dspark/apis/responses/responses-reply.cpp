// A reply of the Responses API, and its events.
#include "dspark/apis/shared/arguments.h"
#include "dspark/apis/shared/errors.h"
#include "dspark/apis/shared/reply.h"
#include "server-common.h"

#include <ctime>

namespace dspark::apis {

namespace {

class responses_writer : public block_reply {
  public:
    explicit responses_writer(request given) : block_reply(std::move(given)) {
        whole = {
            { "id", "resp_" + random_string() },
            { "object", "response" },
            { "created_at", std::time(nullptr) },
            { "status", "in_progress" },
            { "model", json_value(asked.original, "model", std::string()) },
            { "output", json::array() },
            { "error", nullptr },
            { "incomplete_details", nullptr },
            { "store", false },
            { "tools", json::array() },
            { "tool_choice", "auto" },
            { "parallel_tool_calls", true },
        };
        for (const char * key : { "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning",
                                  "temperature", "text", "tool_choice", "tools", "top_logprobs", "top_p" }) {
            whole[key] = json_value(asked.original, key, whole.value(key, json()));
        }
    }

    void fail(const json & error) override {
        on_start();
        const json code  = openai_error(error).value("code", json());
        const json cause = {
            { "code", code.is_string() ? code : json("server_error") },
            { "message", error.value("message", "") },
            { "param", nullptr }
        };
        emit("error", cause);
        whole["status"] = "failed";
        whole["error"]  = cause;
        emit("response.failed", {
                                    { "response", whole }
        });
    }

    void keep_alive() override {
        n_events == 0 ? on_start() :
                        emit("response.in_progress", {
                                                         { "response", whole }
        });
    }

  private:
    void emit(const std::string & type, json data) {
        data["type"]            = type;
        data["sequence_number"] = n_events++;
        send(type, data);
    }

    // An event about the current item.
    void emit_within(const std::string & type, json data) {
        data["item_id"]      = item_id;
        data["output_index"] = n_closed;
        emit("response." + type, data);
    }

    static json part_of(const block & given) {
        if (given.kind == block::THINKING) {
            return {
                { "type", "reasoning_text" },
                { "text", given.text       }
            };
        }
        return {
            { "type",        "output_text"  },
            { "text",        given.text     },
            { "annotations", json::array()  },
            { "logprobs",    given.logprobs }
        };
    }

    json item_of(const block & given, const std::string & status) const {
        json item = {
            { "id",     item_id },
            { "status", status  }
        };
        if (given.kind != block::CALL) {
            item["content"] = given.text.empty() ? json::array() : json::array({ part_of(given) });
        }
        if (given.kind == block::THINKING) {
            item["type"]              = "reasoning";
            item["summary"]           = json::array();
            item["encrypted_content"] = is_sealing && !given.text.empty() ? sealed(given.text) : "";
        } else if (given.kind == block::TEXT) {
            item["type"] = "message";
            item["role"] = "assistant";
        } else if (given.called.kind == tool::SEARCH) {
            item["type"]      = "tool_search_call";
            item["execution"] = "client";
            item["arguments"] = finished_arguments(given.text);
        } else {
            const bool is_custom                    = given.called.kind == tool::CUSTOM;
            item["type"]                            = is_custom ? "custom_tool_call" : "function_call";
            item["name"]                            = given.called.name;
            item[is_custom ? "input" : "arguments"] = is_custom ? custom_input(given.text) : given.text;
            if (!given.called.space.empty()) {
                item["namespace"] = given.called.space;
            }
        }
        if (given.kind == block::CALL) {
            item["call_id"] = "call_" + given.id;
        }
        return item;
    }

    void on_start() override {
        whole["model"] = last_chunk.value("model", whole.at("model"));
        if (n_events > 0) {  // a keep-alive came first
            return;
        }
        emit("response.created", {
                                     { "response", whole }
        });
        emit("response.in_progress", {
                                         { "response", whole }
        });
    }

    void on_progress(const json & progress) override {
        emit("response.in_progress", {
                                         { "response",        whole    },
                                         { "prompt_progress", progress }
        });
    }

    void on_open(const block & opened) override {
        const char * call_prefix = opened.called.kind == tool::CUSTOM ? "ctc_" : "fc_";
        item_id                  = (opened.kind == block::THINKING ? "rs_" :
                                    opened.kind == block::TEXT     ? "msg_" :
                                                                     call_prefix) +
                                   random_string();
        emit("response.output_item.added",
             {
                 { "output_index", n_closed },
                 { "item", item_of(opened, "in_progress") }
        });
        if (opened.kind != block::CALL) {
            emit_within("content_part.added", {
                                                  { "content_index", 0               },
                                                  { "part",          part_of(opened) }
            });
        }
    }

    void on_add(const block & current, const std::string & text, const json & logprobs) override {
        if (current.kind == block::THINKING) {
            emit_within("reasoning_text.delta", {
                                                    { "content_index", 0    },
                                                    { "delta",         text }
            });
        } else if (current.kind == block::TEXT) {
            emit_within("output_text.delta", {
                                                 { "content_index", 0        },
                                                 { "delta",         text     },
                                                 { "logprobs",      logprobs }
            });
        } else if (current.called.kind == tool::FUNCTION) {
            emit_within("function_call_arguments.delta", {
                                                             { "delta", text }
            });
        }
    }

    void on_close(const block & closed) override {
        const json item = item_of(closed, closed.is_cut ? "incomplete" : "completed");
        if (closed.kind != block::CALL) {
            emit_within(closed.kind == block::TEXT ? "output_text.done" : "reasoning_text.done",
                        {
                            { "content_index", 0               },
                            { "text",          closed.text     },
                            { "logprobs",      closed.logprobs }
            });
            emit_within("content_part.done", {
                                                 { "content_index", 0               },
                                                 { "part",          part_of(closed) }
            });
        } else if (closed.called.kind == tool::FUNCTION) {
            emit_within("function_call_arguments.done",
                        {
                            { "name",      closed.called.name },
                            { "arguments", closed.text        }
            });
        } else if (closed.called.kind == tool::CUSTOM) {
            emit_within("custom_tool_call_input.delta", {
                                                            { "delta", item.at("input") }
            });
            emit_within("custom_tool_call_input.done", {
                                                           { "input", item.at("input") }
            });
        }
        emit("response.output_item.done", {
                                              { "output_index", n_closed },
                                              { "item",         item     }
        });
        whole["output"].push_back(item);
    }

    void on_finish() override {
        const std::string status = is_cut() ? "incomplete" : "completed";
        whole["status"]          = status;
        if (is_cut()) {
            whole["incomplete_details"] = json::object({
                { "reason", "max_output_tokens" }
            });
        } else {
            whole["completed_at"] = std::time(nullptr);
        }
        whole["usage"] = {
            { "input_tokens",          n_prompt                                                       },
            { "input_tokens_details",  { { "cached_tokens", n_cached }, { "cache_write_tokens", 0 } } },
            { "output_tokens",         n_generated                                                    },
            { "output_tokens_details", { { "reasoning_tokens", n_thinking } }                         },
            { "total_tokens",          n_prompt + n_generated                                         },
        };
        whole = with_notices(whole);
        emit("response." + status, with_notices({
                                       { "response", whole }
        }));
    }

    const bool  is_sealing = includes(asked, "reasoning.encrypted_content");
    std::string item_id;
    int         n_events = 0;
};

}  // namespace

std::unique_ptr<reply> responses_reply(request asked) {
    return std::make_unique<responses_writer>(std::move(asked));
}

}  // namespace dspark::apis
