#include "request.h"

#include "arguments.h"
#include "base64.hpp"
#include "common.h"
#include "dspark/prompt/chat-rules.h"
#include "history.h"

#include <algorithm>

namespace dspark::apis {

void content::add_text(const std::string & text) {
    if (!text.empty()) {
        parts.push_back({
            { "type", "text" },
            { "text", text   }
        });
    }
}

void content::add_image(const std::string & url) {
    add_media({
        { "type",      "image_url"        },
        { "image_url", { { "url", url } } }
    });
}

void content::add_media(const json & part) {
    parts.push_back(part);
    has_media = true;
}

void content::append(const content & other) {
    parts.insert(other.parts);
    has_media |= other.has_media;
}

json content::value() const {
    if (has_media) {
        return parts;
    }
    std::vector<std::string> texts;
    for (const json & part : parts) {
        texts.push_back(part.at("text"));
    }
    return string_join(texts, "\n");
}

json function_call(const std::string & id, const std::string & name, const std::string & arguments) {
    const bool is_whole = json::parse_no_throw(arguments).is_object();
    const json function = {
        { "name",      name                                                      },
        { "arguments", is_whole ? arguments : mended_arguments(arguments).dump() }
    };
    return {
        { "id",       id         },
        { "type",     "function" },
        { "function", function   }
    };
}

std::string custom_arguments(const field & input) {
    return json::object({
                            { CUSTOM_INPUT, input.text() }
    })
        .dump();
}

json & request::assistant_turn(bool may_follow_text, bool may_follow_calls) {
    const bool is_open = !messages.empty() && messages.back().at("role") == "assistant" &&
                         (may_follow_text || messages.back().at("content") == "") &&
                         (may_follow_calls || !messages.back().contains("tool_calls"));
    if (!is_open) {
        messages.push_back({
            { "role",    "assistant" },
            { "content", ""          }
        });
    }
    return messages.back();
}

void request::add_message(const std::string & role, const content & parts) {
    if (role != "assistant") {
        messages.push_back({
            { "role",    role          },
            { "content", parts.value() }
        });
    } else if (!parts.empty()) {
        assistant_turn(false, false)["content"] = parts.value();
    }
}

void request::add_thinking(const std::string & text) {
    if (text.empty()) {
        return;
    }
    if (!messages.empty() && messages.back().contains("reasoning_content")) {
        messages.push_back({
            { "role",    "assistant" },
            { "content", ""          }
        });
    }
    assistant_turn(false, false)["reasoning_content"] = text;
}

void request::add_call(const std::string & id, const std::string & name, const std::string & arguments) {
    json & turn = assistant_turn(true, true);
    if (!turn.contains("tool_calls")) {
        turn["tool_calls"] = json::array();
    }
    turn["tool_calls"].push_back(function_call(id, name, arguments));
}

void request::add_result(const std::string & id, const std::string & name, const content & parts) {
    messages.push_back({
        { "role",         "tool"        },
        { "tool_call_id", id            },
        { "name",         name          },
        { "content",      parts.value() }
    });
}

void request::offer(const tool & origin, const std::string & description, const json & parameters, bool is_strict) {
    const std::string name     = origin.name_for_model();
    json              function = {
        { "name",        name        },
        { "description", description },
        { "parameters",  parameters  }
    };
    if (is_strict) {
        function["strict"] = true;
    }
    const json offered = {
        { "type",     "function" },
        { "function", function   }
    };
    if (tools.insert_or_assign(name, origin).second) {
        functions.push_back(offered);
        return;
    }
    for (json & earlier : functions) {  // a tool search may bring a definition again
        if (earlier.at("function").at("name") == name) {
            earlier = offered;
        }
    }
}

void request::add_function(const tool &        origin,
                           const std::string & description,
                           const field &       parameters,
                           const field &       strict) {
    offer(origin, description, parameters ? parameters.object() : json::object(), strict.is_true());
}

void request::add_custom(const tool & origin, std::string description, const field & grammar) {
    if (grammar) {
        description +=
            "\nThe input follows this " + grammar["syntax"].text() + " grammar:\n" + grammar["definition"].text();
    }
    const json properties = {
        { CUSTOM_INPUT, { { "type", "string" } } }
    };
    offer(origin, description,
          {
              { "type",                 "object"                      },
              { "properties",           properties                    },
              { "required",             json::array({ CUSTOM_INPUT }) },
              { "additionalProperties", false                         }
    },
          false);
}

tool request::tool_named(const std::string & name_for_model) const {
    const auto found = tools.find(name_for_model);
    return found != tools.end() ? found->second : tool{ tool::FUNCTION, name_for_model, "" };
}

void request::allow_tools(const std::vector<field> & names, const std::string & mode) {
    std::set<std::string> wanted, known;
    for (const field & name : names) {
        wanted.insert(name.text());
    }
    json allowed = json::array();
    for (const json & function : functions) {
        const tool origin = tool_named(function.at("function").at("name"));
        if (wanted.count(origin.name) || wanted.count(origin.space) || wanted.count(origin.name_for_model())) {
            allowed.push_back(function);
            known.insert({ origin.name, origin.space, origin.name_for_model() });
        }
    }
    for (const field & name : names) {
        if (name.text().empty() || !known.count(name.text())) {
            name.refuse("is '" + name.text() + "', which is not among the tools that this server can offer the model.");
        }
    }
    functions           = allowed;
    chat["tool_choice"] = mode;
}

void request::force_tool(const field & name) {
    allow_tools({ name }, "required");
    chat["parallel_tool_calls"] = false;
}

std::string request::show_found(const std::string & name_for_model) {
    for (const json & offered : functions) {
        if (offered.at("function").at("name") == name_for_model) {
            chat[FOUND_TOOLS][name_for_model] = true;
            return offered.dump_safe();
        }
    }
    return "";
}

void request::set_schema(const field & schema, const std::string & description) {
    const json format = {
        { "schema",      schema ? schema.object() : json::object() },
        { "description", description                               }
    };
    chat["response_format"] = {
        { "type",        "json_schema" },
        { "json_schema", format        }
    };
}

void request::set_verbosity(const field & level) {
    if (level) {
        chat["verbosity"] = level.one_of({ "low", "medium", "high" });
    }
}

// The server gives a token's own log-probability only along with at least one alternative.
void request::set_logprobs(const field & n_top) {
    n_top_logprobs = n_top ? n_top.integer() : 0;
    if (n_top_logprobs < 0) {
        n_top.refuse("must not be negative.");
    }
    chat["logprobs"]     = true;
    chat["top_logprobs"] = std::max(n_top_logprobs, 1);
}

// The server continues a last message from the assistant, and there can be only one such.
static void join_last_turns(json & messages) {
    const auto is_plain_turn = [&](size_t i) {
        return messages[i].at("role") == "assistant" && messages[i].at("content").is_string() &&
               !messages[i].contains("tool_calls");
    };
    size_t first = messages.size();
    while (first > 0 && is_plain_turn(first - 1)) {
        first--;
    }
    for (const char * key : { "reasoning_content", "content" }) {
        content joined;
        for (size_t i = first; i < messages.size(); ++i) {
            joined.add_text(messages[i].value(key, ""));
        }
        if (!joined.empty()) {
            messages[first][key] = joined.value();
        }
    }
    while (messages.size() > first + 1) {
        messages.erase(messages.size() - 1);
    }
}

void request::finish(const field & source_of_messages) {
    if (messages.empty()) {
        source_of_messages.refuse("must hold at least one message.");
    }
    const field body(original);
    for (const char * key : { "stream", "parallel_tool_calls" }) {
        body[key].is_true();                              // the server would take another type for the default
    }
    if (const field format = body["reasoning_format"]) {  // the server would take another name for its own fault
        format.one_of({ "none", "auto", "deepseek", "deepseek-legacy" });
    }
    messages = with_results_in_order(messages, source_of_messages);
    join_last_turns(messages);
    chat["messages"] = std::move(messages);
    chat.erase("tools");
    if (!functions.empty()) {
        chat["tools"] = std::move(functions);
    }
    if (const field extra = body["extra_params"]) {
        chat.erase("extra_params");
        for (const auto & [key, value] : extra.object().items()) {
            chat[key] = value;
        }
    }
}

void require_direct_calls(const field & tool) {
    const std::vector<std::string> callers = tool["allowed_callers"].texts();
    if (!callers.empty() && std::find(callers.begin(), callers.end(), "direct") == callers.end()) {
        tool["allowed_callers"].refuse("must include 'direct', as this server runs no code that could call the tool.");
    }
}

static const std::string SEAL = "dspark:";

std::string sealed(const std::string & thinking) {
    return SEAL + base64::encode(thinking);
}

std::string unsealed(const std::string & seal) {
    try {
        return string_starts_with(seal, SEAL) ? base64::decode(seal.substr(SEAL.size())) : "";
    } catch (const base64_error &) {
        return "";
    }
}

}  // namespace dspark::apis
