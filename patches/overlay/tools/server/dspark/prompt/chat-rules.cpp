#include "chat-rules.h"

#include "dspark/options/flags.h"

#include <algorithm>
#include <cstdlib>

namespace dspark {

static void think_unless_told(json & body, bool is_on) {
    json arguments = json_value(body, "chat_template_kwargs", json::object());
    if (arguments.is_object() && !arguments.contains("enable_thinking")) {
        arguments["enable_thinking"] = is_on;
        body["chat_template_kwargs"] = arguments;
    }
}

static void settle_tools(json & body, const server_chat_params & options) {
    const json        caps      = common_chat_templates_get_caps(options.tmpls.get());
    const std::string choice    = json_value(body, "tool_choice", std::string("auto"));
    const bool        has_tools = !json_value(body, "tools", json()).empty();
    if (choice == "required" && !has_tools) {
        throw std::invalid_argument("tool_choice requires a call, but the request has no tools");
    }
    if (has_tools && choice != "none" && !caps.value("supports_tools", true)) {
        throw std::invalid_argument("this model's chat template has no tools; leave them out, or serve another model");
    }
    for (const json & message : body.at("messages")) {
        if (message.contains("tool_calls") && !caps.value("supports_tool_calls", true)) {
            throw std::invalid_argument(
                "this model's chat template cannot show past tool calls; leave them out, or serve another model");
        }
    }
    if (choice == "required") {  // the format is for an answer, which this reply is not
        body.erase("response_format");
    }
}

// llama.cpp takes these mistakes of a client for its own, and answers 500, which clients retry.
static void require_readable(const json & message, const server_chat_params & options, const json & caps) {
    const json content = json_value(message, "content", json());
    for (const json & part : content.is_array() ? content : json::array()) {
        const std::string type = json_value(part, "type", std::string());
        const char *      kind = type == "image_url" && !options.allow_image                            ? "image" :
                                 type == "input_audio" && !options.allow_audio                          ? "audio" :
                                 (type == "input_video" || type == "video_url") && !options.allow_video ? "video" :
                                                                                                          nullptr;
        if (kind) {
            throw std::invalid_argument(std::string(kind) + " input is not supported: this model reads text only.");
        }
    }
    for (const json & call : json_value(message, "tool_calls", json::array())) {
        const json arguments = json_value(json_value(call, "function", json()), "arguments", json());
        try {
            if (arguments.is_string() && caps.value("supports_object_arguments", false)) {
                json::parse(arguments.get<std::string>());
            }
        } catch (const common_json_error & cause) {
            throw std::invalid_argument(std::string("Failed to parse tool call arguments as JSON: ") + cause.what());
        }
    }
}

static void open_with_system_text(json & body, const std::string & text) {
    json messages = json::array({
        json::object({ { "role", "system" }, { "content", text } }
        )
    });
    messages.insert(body.at("messages"));
    body["messages"] = messages;
}

static void add_system_text(json & body, const std::string & text) {
    json & first = body.at("messages").at(0);
    if (first.at("role") == "system" && first.at("content").is_string()) {
        first["content"] = first.at("content").get<std::string>() + "\n\n" + text;
    } else {
        open_with_system_text(body, text);
    }
}

static void apply_chat_defaults(json & body) {
    const json & defaults   = given_model_flags().chat_defaults;
    const json & messages   = body.at("messages");
    const bool   has_system = std::any_of(messages.begin(), messages.end(), [](const json & message) {
        return message.at("role") == "system" || message.at("role") == "developer";
    });
    if (const std::string system = defaults.value("system", ""); !system.empty() && !has_system) {
        open_with_system_text(body, system);
    }
    const bool has_format = !json_value(body, "response_format", json()).empty() || body.contains("json_schema") ||
                            !json_value(body, "grammar", std::string()).empty();
    if (defaults.contains("schema") && !has_format) {
        body["response_format"] = {
            { "type",        "json_schema"                           },
            { "json_schema", { { "schema", defaults.at("schema") } } }
        };
    }
}

static void ask_for_verbosity(json & body) {
    const std::string level = json_value(body, "verbosity", std::string());
    if (level == "low" || level == "high") {
        add_system_text(body, level == "low" ? "Keep your answers short." : "Give thorough answers.");
    }
}

// A grammar gives the model a schema's shape, but not its prose.
static void show_described_schema(json & body) {
    const json        format      = json_value(json_value(body, "response_format", json()), "json_schema", json());
    const std::string description = json_value(format, "description", std::string());
    const std::string schema      = json_value(format, "schema", json::object()).dump();
    if (description.empty() && schema.find("\"description\":\"") == std::string::npos) {
        return;
    }
    add_system_text(body,
                    (description.empty() ? "" : description + "\n") + "Answer in JSON with this schema: " + schema);
}

void check_logit_bias(const json & body, const llama_vocab * vocab) {
    const json biases = json_value(body, "logit_bias", json());
    if (!biases.is_object()) {
        return;
    }
    for (const auto & [key, bias] : biases.items()) {
        char *     end   = nullptr;
        const long token = std::strtol(key.c_str(), &end, 10);
        if (*end == 0 && (token < 0 || token >= llama_vocab_n_tokens(vocab))) {
            throw std::invalid_argument("logit_bias has the token " + key +
                                        ", which is not in this model's vocabulary");
        }
        if (!bias.is_number() && bias != false) {
            throw std::invalid_argument("logit_bias must give a number for the token " + key);
        }
    }
}

void settle_request(json & body, const server_chat_params & options) {
    apply_chat_defaults(body);
    settle_tools(body, options);
    const json caps = common_chat_templates_get_caps(options.tmpls.get());
    for (const json & message : body.at("messages")) {
        require_readable(message, options, caps);
    }
    ask_for_verbosity(body);
    show_described_schema(body);

    const std::string effort = json_value(body, "reasoning_effort", std::string());
    if (!effort.empty()) {
        think_unless_told(body, effort != "none");
    }
}

void hide_found_tools(const json & body, common_chat_templates_inputs & inputs) {
    const json                    found = json_value(body, FOUND_TOOLS, json::object());
    std::vector<common_chat_tool> shown;
    std::copy_if(inputs.tools.begin(), inputs.tools.end(), std::back_inserter(shown),
                 [&](const common_chat_tool & tool) { return !found.contains(tool.name); });
    // Without any, the template would not say how to call one.
    if (!shown.empty() && shown.size() < inputs.tools.size()) {
        inputs.chat_template_kwargs.emplace("tools", common_chat_tools_to_json_oaicompat(shown).dump());
    }
}

void require_tool_grammar(const common_chat_templates_inputs & inputs, const common_chat_session & session) {
    if (!inputs.json_schema.empty() && !inputs.tools.empty() && inputs.tool_choice != COMMON_CHAT_TOOL_CHOICE_NONE &&
        session.grammar().find("tool-call") == std::string::npos) {
        throw std::invalid_argument(
            "this model's chat template cannot have tools together with a response_format; leave one out, or set "
            "tool_choice to 'required' or 'none'");
    }
}

bool is_reply_text(const llama_vocab * vocab, llama_token token) {
    if (!llama_vocab_is_control(vocab, token)) {
        return false;
    }
    const std::string_view text = llama_vocab_get_text(vocab, token);
    return !llama_vocab_is_eog(vocab, token) && token != llama_vocab_bos(vocab) && token != llama_vocab_pad(vocab) &&
           text != "<unk>" && !string_starts_with(text, "<|") &&
           !string_starts_with(text, "<\xef\xbd\x9c");  // a wide bar
}

}  // namespace dspark
