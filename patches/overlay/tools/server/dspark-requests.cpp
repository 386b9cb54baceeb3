#include "dspark-requests.h"

static void think_unless_told(json & body, bool is_on) {
    json arguments = json_value(body, "chat_template_kwargs", json::object());
    if (arguments.is_object() && !arguments.contains("enable_thinking")) {
        arguments["enable_thinking"] = is_on;
        body["chat_template_kwargs"] = arguments;
    }
}

// The Responses API has the name at the top, and the chat API inside "function".
static std::string name_of(const json & item) {
    return json_value(json_value(item, "function", item), "name", std::string());
}

static void force_named_tool(json & body) {
    const std::string name = name_of(body.at("tool_choice"));
    for (const json & tool : json_value(body, "tools", json::array())) {
        if (name_of(tool) == name) {
            body["tools"]               = json::array({ tool });
            body["tool_choice"]         = "required";
            body["parallel_tool_calls"] = false;
            return;
        }
    }
    throw std::invalid_argument("tool_choice names the function '" + name + "', which is not among the tools");
}

void dspark_settle_request(json & body, const server_chat_params & options) {
    if (json_value(body, "tool_choice", json()).is_object()) {
        force_named_tool(body);
    }
    const std::string choice    = json_value(body, "tool_choice", std::string("auto"));
    const bool        has_tools = !json_value(body, "tools", json()).empty();
    if (choice == "required" && !has_tools) {
        throw std::invalid_argument("tool_choice requires a call, but the request has no tools");
    }
    if (has_tools && choice != "none" &&
        !common_chat_templates_get_caps(options.tmpls.get()).value("supports_tools", true)) {
        throw std::invalid_argument("this model's chat template has no tools; leave them out, or serve another model");
    }

    const std::string effort = json_value(body, "reasoning_effort", std::string());
    if (!effort.empty()) {
        think_unless_told(body, effort != "none");
    }
}

void dspark_convert_anthropic(const json & body, json & converted) {
    const json        choice = json_value(body, "tool_choice", json::object());
    const std::string type   = json_value(choice, "type", std::string());
    if (type == "tool") {
        converted["tool_choice"] = choice;
    } else if (type == "none") {
        converted["tool_choice"] = type;
    }
    if (json_value(choice, "disable_parallel_tool_use", false)) {
        converted["parallel_tool_calls"] = false;
    }

    const std::string thinking = json_value(json_value(body, "thinking", json::object()), "type", std::string());
    if (!thinking.empty()) {
        think_unless_told(converted, thinking != "disabled");
    }
}
