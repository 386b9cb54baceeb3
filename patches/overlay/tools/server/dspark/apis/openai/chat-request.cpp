// Chat Completions: the forms that the server's own route does not know become ones that it does.
#include "dspark/apis/shared/history.h"
#include "dspark/apis/shared/request.h"

namespace dspark::apis {

namespace {

// Some clients keep the thinking among the parts.
content chat_content(const field & given, content & thinking) {
    if (given.is_text()) {
        return content(given.text());
    }
    content parts;
    for (const field & part : given.items()) {
        const std::string type = part.is_text() ? "" : part["type"].text();
        if (part.is_text()) {
            parts.add_text(part.text());
        } else if (type == "text" || type == "input_text" || type == "output_text" || type == "refusal") {
            parts.add_text(part[type == "refusal" ? "refusal" : "text"].text());
        } else if (type == "thinking" || type == "reasoning") {
            thinking.append(chat_content(part[part["text"] ? "text" : type.c_str()], thinking));
        } else if (type == "image_url" || type == "input_audio" || type == "input_video" || type == "video_url") {
            parts.add_media(part.object());
        } else {
            part["type"].refuse_value("Send the content as text.");
        }
    }
    return parts;
}

json chat_calls(const field & message) {
    json calls = json::array();
    for (const field & call : message["tool_calls"].items()) {
        const std::string id = call["id"].text_or("");
        if (call["type"] && call["type"].one_of({ "function", "custom" }) == "custom") {
            calls.push_back(
                function_call(id, call["custom"]["name"].text(), custom_arguments(call["custom"]["input"])));
        } else {
            const field function = call["name"] && !call["function"] ? call : call["function"];
            calls.push_back(function_call(id, function["name"].text(), arguments_text(function["arguments"])));
        }
    }
    if (const field call = message["function_call"]) {
        calls.push_back(function_call("", call["name"].text(), arguments_text(call["arguments"])));
    }
    return calls;
}

json chat_message(const field & message) {
    const std::string role = message["role"].one_of({ "system", "developer", "user", "assistant", "tool", "function" });
    const bool        is_result = role == "tool" || role == "function";
    message["audio"].refuse_if_used("the model has no earlier audio to refer to.");
    if (role != "assistant" && !message.object().contains("content")) {
        message["content"].refuse("is required.");
    }

    json plain = message.members();
    for (const char * key : { "refusal", "tool_calls", "function_call", "reasoning", "reasoning_content" }) {
        plain.erase(key);
    }
    const auto data = is_result ? result_as_data(message["content"]) : std::nullopt;
    content    thinking;
    content    parts = data ? content(*data) : chat_content(message["content"], thinking);
    parts.add_text(message["refusal"].text_or(""));
    const std::string speaker = message["name"].text_or("");
    if (!is_result && !speaker.empty() && !parts.empty()) {  // templates do not show it
        content named(speaker + ":");
        named.append(parts);
        parts = named;
        plain.erase("name");
    }
    plain["role"]    = is_result ? "tool" : role;
    plain["content"] = parts.value();

    if (thinking.empty()) {
        thinking.add_text(thinking_in(message));
    } else if (role != "assistant") {
        message["role"].refuse("must be 'assistant' in a message with thinking.");
    }
    if (!thinking.empty()) {
        plain["reasoning_content"] = thinking.value();
    }
    if (const field id = message["tool_call_id"]) {
        plain["tool_call_id"] = id.text();
    }
    if (const json calls = chat_calls(message); !calls.empty()) {
        if (role != "assistant") {
            message["role"].refuse("must be 'assistant' in a message with calls.");
        }
        plain["tool_calls"] = calls;
    }
    return plain;
}

void read_chat_tools(const field & body, request & out) {
    const auto add_function = [&](const field & function) {
        out.add_function({ tool::FUNCTION, function["name"].text(), "" }, function["description"].text_or(""),
                         function["parameters"], function["strict"]);
    };
    for (const field & given : body["tools"].items()) {
        if (given["type"].one_of({ "function", "custom" }) == "function") {
            add_function(given["function"]);
        } else {
            const field custom = given["custom"];
            out.add_custom({ tool::CUSTOM, custom["name"].text(), "" }, custom["description"].text_or(""),
                           custom["format"]["grammar"]);
        }
    }
    for (const field & function : body["functions"].items()) {
        add_function(function);
    }
    if (uses_legacy_functions(out)) {
        out.chat["parallel_tool_calls"] = false;
    }
}

field chosen_name(const field & choice) {
    return choice["name"] ? choice["name"] : choice[choice["custom"] ? "custom" : "function"]["name"];
}

void read_chat_choice(const field & choice, request & out) {
    if (choice.is_text()) {
        out.chat["tool_choice"] = choice.one_of({ "none", "auto", "required" });
    } else if (const field allowed = choice["allowed_tools"]) {
        std::vector<field> names;
        for (const field & entry : allowed["tools"].items()) {
            names.push_back(chosen_name(entry));
        }
        out.allow_tools(names, allowed["mode"].one_of({ "auto", "required" }));
    } else if (choice) {
        out.force_tool(chosen_name(choice));
    }
}

}  // namespace

bool uses_legacy_functions(const request & asked) {
    const field body(asked.original);
    return !body["functions"].is_unused() && body["tools"].is_unused();
}

request read_chat(const json & given) {
    const field body(given);
    request     out(given);

    body["audio"].refuse_if_used("the model writes text only.");
    body["moderation"].refuse_if_used("this server has no moderation model.");
    if (body["web_search_options"]) {
        body["web_search_options"].refuse("is not supported: this server does not search the web.");
    }
    for (const field & modality : body["modalities"].items()) {
        modality.one_of({ "text" });
    }
    if (const field effort = body["reasoning_effort"]) {
        out.chat["reasoning_effort"] = effort.text();
    }
    if (body["logprobs"].is_true()) {
        out.set_logprobs(body["top_logprobs"]);
    }
    body["stop"].texts();
    out.set_verbosity(body["verbosity"]);
    if (const field format = body["response_format"]; !format.is_unused()) {
        const field wrapper = format["json_schema"] ? format["json_schema"] : format;
        if (format["type"].one_of({ "text", "json_object", "json_schema" }) == "json_schema") {
            out.set_schema(wrapper["schema"], wrapper["description"].text_or(""));
        }
    }

    for (const field & message : body["messages"].items()) {
        out.messages.push_back(chat_message(message));
    }
    read_chat_tools(body, out);
    read_chat_choice(body[body["tool_choice"] ? "tool_choice" : "function_call"], out);
    out.chat.erase("functions");
    out.chat.erase("function_call");
    out.finish(body["messages"]);
    return out;
}

}  // namespace dspark::apis
