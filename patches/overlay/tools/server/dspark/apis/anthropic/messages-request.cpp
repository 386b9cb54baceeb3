// Anthropic's Messages API.
#include "common.h"
#include "dspark/apis/shared/history.h"
#include "dspark/apis/shared/request.h"
#include "dspark/schema/values.h"

#include <algorithm>

namespace dspark::apis {

namespace {

content block_list(const field & given);

void add_labelled(content & parts, const std::string & label, const field & value) {
    if (!value.is_unused()) {
        parts.add_text(label + ": " + value.text());
    }
}

// Any block that is plain content, as opposed to thinking, a call or a result.
void add_block(content & parts, const field & block) {
    const std::string type   = block["type"].text();
    const field       source = block["source"];
    if (type == "document" || type == "search_result") {
        block["citations"]["enabled"].refuse_if_used("the model cannot cite passages.");
        add_labelled(parts, "Title", block["title"]);
    }
    if (type == "text") {
        parts.add_text(block["text"].text());
    } else if (type == "image") {
        parts.add_image(source["type"].one_of({ "base64", "url" }) == "url" ?
                            source["url"].text() :
                            "data:" + source["media_type"].text_or("image/jpeg") + ";base64," + source["data"].text());
    } else if (type == "document") {
        add_labelled(parts, "Context", block["context"]);
        if (source["type"].text() != "text" && source["type"].text() != "content") {
            source["type"].refuse_value("Send the document as text.");
        }
        parts.append(source["type"].text() == "text" ? content(source["data"].text()) : block_list(source["content"]));
    } else if (type == "search_result") {
        add_labelled(parts, "Source", source);
        parts.append(block_list(block["content"]));
    } else if (type == "tool_reference") {
        add_labelled(parts, "Tool found", block["tool_name"]);
    } else {
        block["type"].refuse_value();
    }
}

content block_list(const field & given) {
    if (given.is_text()) {
        return content(given.text());
    }
    content parts;
    for (const field & block : given.items()) {
        add_block(parts, block);
    }
    return parts;
}

// Claude Code offers a deferred tool only once its own search has found it. Other clients offer all from the start.
bool arrives_when_found(const std::string & name, const request & out) {
    const json & offered = member(out.original, "tools");
    return out.tools.count("ToolSearch") && std::any_of(offered.begin(), offered.end(), [&](const json & given) {
               return member(given, "name") == name && member(given, "defer_loading") == true;
           });
}

content tool_result(const field & block, request & out) {
    content    parts(block["is_error"].is_true() || block["status"].text_or("") == "failed" ? "Error:" : "");
    const auto data = result_as_data(block["content"]);
    parts.append(data ? content(*data) : block_list(block["content"]));
    if (!data && !block["content"].is_text()) {
        for (const field & item : block["content"].items()) {
            if (item["type"].text() == "tool_reference" && arrives_when_found(item["tool_name"].text_or(""), out)) {
                parts.add_text(out.show_found(item["tool_name"].text()));
            }
        }
    }
    return parts;
}

// Claude Code counts down a budget at Anthropic in its system messages, which says nothing about this model's context.
std::string without_countdown(std::string system) {
    const std::string start = "<total_tokens>", end = " tokens left</total_tokens>";
    for (size_t at = system.find(start); at != system.npos; at = system.find(start, at)) {
        const size_t after = std::min(system.find_first_not_of("0123456789", at + start.size()), system.size());
        if ((at == 0 || system[at - 1] == '\n') && system.compare(after, end.size(), end) == 0) {
            system.erase(at, system.find_first_not_of('\n', after + end.size()) - at);
        } else {
            at = after;
        }
    }
    return system;
}

void add_message(const std::string & role, const content & parts, request & out) {
    if (role != "system" || parts.empty() || !parts.value().is_string()) {
        out.add_message(role, parts);
    } else if (const content rest(without_countdown(parts.value())); !rest.empty()) {
        out.add_message(role, rest);
    }
}

void read_turn(const field & message, request & out) {
    const std::string role = message["role"].one_of({ "user", "assistant", "system" });
    if (message["content"].is_text()) {
        add_message(role, content(message["content"].text()), out);
        return;
    }
    if (!message["content"] && role != "assistant") {
        message["content"].refuse("is required.");
    }
    content    parts;
    const auto end_parts = [&] {
        if (!parts.empty()) {
            add_message(role, std::exchange(parts, {}), out);
        }
    };
    for (const field & block : message["content"].items()) {
        const std::string type = block["type"].text();
        block["toolset_name"].refuse_if_used("this server has none of Anthropic's toolsets.");
        if (type == "tool_result" && role == "user") {
            end_parts();
            out.add_result(block["tool_use_id"].text(), "", tool_result(block, out));
        } else if (type == "tool_use" && role == "assistant") {
            end_parts();
            out.add_call(block["id"].text_or(""), block["name"].text(), arguments_text(block["input"]));
        } else if (type == "thinking" && role == "assistant") {
            end_parts();
            out.add_thinking(block["thinking"].is_unused() ? unsealed(block["signature"].text_or("")) :
                                                             block["thinking"].text());
        } else if (type == "redacted_thinking") {
            out.left_out.insert(type);
        } else {
            add_block(parts, block);
        }
    }
    end_parts();
}

// A system message may be meant for one turn alone.
void read_turns(const std::vector<field> & messages, request & out) {
    size_t last_question = 0;
    for (size_t at = 0; at < messages.size(); ++at) {
        last_question = messages[at]["role"].value() == "user" ? at : last_question;
    }
    for (size_t at = 0; at < messages.size(); ++at) {
        const field until = messages[at]["clear_at"];
        if (!until || until.one_of({ "never", "next_user_message" }) == "never" || at >= last_question) {
            read_turn(messages[at], out);
        }
    }
}

// Claude Code opens its system prompt with a line for Anthropic's accounts. Parts of it change with each request and
// others with each conversation, which would defeat the prompt cache.
std::string without_stamp(const std::string & system) {
    if (!string_starts_with(system, "x-anthropic-billing-header:")) {
        return system;
    }
    const size_t line_end = std::min(system.find('\n'), system.size());
    const size_t last     = system.rfind(';', line_end);
    const size_t start    = system.find_first_not_of(" \r\n", last == std::string::npos ? line_end : last + 1);
    return start == std::string::npos ? "" : system.substr(start);
}

// Agents offer these with every request. No search for tools is needed, since the model sees the deferred ones too.
bool is_hosted_by_anthropic(const std::string & type) {
    return string_starts_with(type, "web_search_") || string_starts_with(type, "web_fetch_") ||
           string_starts_with(type, "tool_search_tool_");
}

void read_messages_tools(const field & body, request & out) {
    for (const field & given : body["tools"].items()) {
        const std::string type = given["type"].text_or("custom");
        if (type == "custom") {
            std::string description = given["description"].text_or("");
            for (const field & example : given["input_examples"].items()) {
                description += "\nExample input: " + example.object().dump();
            }
            require_direct_calls(given);
            out.add_function({ tool::FUNCTION, given["name"].text(), "" }, description, given["input_schema"],
                             given["strict"]);
        } else if (is_hosted_by_anthropic(type)) {
            out.left_out.insert(type);
        } else {
            given["type"].refuse_value("Offer the tool with an input_schema of its own.");
        }
    }
    if (const field choice = body["tool_choice"]) {
        const std::string type  = choice["type"].one_of({ "auto", "any", "tool", "none" });
        out.chat["tool_choice"] = type == "any" ? "required" : type;
        if (type == "tool") {
            out.force_tool(choice["name"]);
        }
        if (choice["disable_parallel_tool_use"].is_true()) {
            out.chat["parallel_tool_calls"] = false;
        }
    }
}

// In this API only `thinking` turns it on, and agents send an effort with every request.
void read_thinking(const field & body, request & out) {
    const field thinking = body["thinking"];
    if (const field effort = body["output_config"]["effort"]; effort && thinking) {
        out.chat["reasoning_effort"] = effort.text();
    }
    if (thinking && !body["chat_template_kwargs"]["enable_thinking"]) {
        const std::string type = thinking["type"].one_of({ "enabled", "adaptive", "between_tools", "disabled" });
        out.chat["chat_template_kwargs"]["enable_thinking"] = type != "disabled";
    }
    if (const field budget = thinking["budget_tokens"]) {
        out.chat["thinking_budget_tokens"] = budget.integer();
    }
}

}  // namespace

request read_messages(const json & given) {
    constexpr int DEFAULT_MAX_TOKENS = 4096;

    const field body(given);
    request     out(given);

    body["container"].refuse_if_used("this server runs no code.");
    body["mcp_servers"].refuse_if_used("this server calls no tools itself. Offer them under 'tools'.");
    body["thread"].refuse_if_used("this server keeps no conversations. Send all of it in 'messages'.");
    body["compaction"].refuse_if_used("ask for a summary in a message.");
    body["server_timeout_minutes"].refuse_if_used("a reply ends when its client hangs up.");
    body["output_config"]["task_budget"].refuse_if_used("limit each reply with 'max_tokens'.");
    if (const field resumption = body["resumption"]) {
        resumption["type"].one_of({ "disabled" });
    }
    out.chat.erase("system");
    out.chat["max_tokens"] = body["max_tokens"] ? body["max_tokens"].integer() : DEFAULT_MAX_TOKENS;
    if (const field words = body["stop_sequences"]) {
        out.chat["stop"] = words.texts();
    }
    if (const field format = body["output_format"] ? body["output_format"] : body["output_config"]["format"]) {
        format["type"].one_of({ "json_schema" });
        out.set_schema(format["schema"], "");
    }
    read_thinking(body, out);
    read_messages_tools(body, out);

    if (const content system = block_list(body["system"]); !system.empty()) {
        add_message("system", system.value().is_string() ? content(without_stamp(system.value())) : system, out);
    }
    read_turns(body["messages"].items(), out);
    out.finish(body["messages"]);
    return out;
}

}  // namespace dspark::apis
