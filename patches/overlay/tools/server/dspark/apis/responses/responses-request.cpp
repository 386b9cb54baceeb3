// OpenAI's Responses API, without the state that OpenAI keeps between requests.
#include "common.h"
#include "dspark/apis/shared/history.h"
#include "dspark/apis/shared/request.h"

namespace dspark::apis {

namespace {

constexpr const char * STATELESS   = "this server keeps no responses. Send the whole conversation in 'input'.";
constexpr const char * TOOL_SEARCH = "tool_search";

content item_content(const field & given) {
    if (given.is_text()) {
        return content(given.text());
    }
    if (!given) {
        given.refuse("is required.");
    }
    content parts;
    for (const field & part : given.items()) {
        const std::string type = part["type"].text();
        if (type == "input_text" || type == "output_text" || type == "text") {
            parts.add_text(part["text"].text());
        } else if (type == "refusal") {
            parts.add_text(part["refusal"].text());
        } else if (type == "input_image") {
            part["file_id"].refuse_if_used("this server keeps no files.");
            parts.add_image(part["image_url"].text());
        } else {
            part["type"].refuse_value("Send the content as text.");
        }
    }
    return parts;
}

// Agents offer these with every request, whatever the server.
bool is_hosted_by_openai(const std::string & type) {
    return string_starts_with(type, "web_search") || type == "image_generation" || type == TOOL_SEARCH;
}

// Returns the names that the model will see. `preface` describes the namespace, once.
std::vector<std::string> read_tool_list(const field &       list,
                                        request &           out,
                                        const std::string & space   = "",
                                        std::string         preface = "") {
    std::vector<std::string> names;
    for (const field & given : list.items()) {
        const std::string type        = given["type"].text();
        std::string       description = std::exchange(preface, "") + given["description"].text_or("");
        tool              origin      = { tool::FUNCTION, "", space };
        require_direct_calls(given);
        if (type == "function") {
            if (const field result = given["output_schema"]) {
                description += "\nIts result follows this schema: " + result.object().dump();
            }
            origin.name = given["name"].text();
            out.add_function(origin, description, given["parameters"], given["strict"]);
        } else if (type == "custom") {
            const field format = given["format"];
            origin             = { tool::CUSTOM, given["name"].text(), space };
            out.add_custom(origin, description, format["definition"] ? format : format["grammar"]);
        } else if (type == TOOL_SEARCH && given["execution"].text_or("") == "client") {
            origin = { tool::SEARCH, TOOL_SEARCH, "" };
            out.add_function(origin, description, given["parameters"], given["strict"]);
        } else if (type == "namespace" && space.empty()) {
            const auto inner = read_tool_list(given["tools"], out, given["name"].text(),
                                              description.empty() ? "" : description + "\n\n");
            names.insert(names.end(), inner.begin(), inner.end());
            continue;
        } else if (is_hosted_by_openai(type)) {
            out.left_out.insert(type);
            continue;
        } else {
            given["type"].refuse_value("Offer the tool as a function.");
        }
        names.push_back(origin.name_for_model());
    }
    return names;
}

void read_reasoning(const field & item, request & out) {
    const auto joined = [&](const char * key) {
        content parts;
        for (const field & part : item[key].items()) {
            parts.add_text(part["text"].text());
        }
        return parts.value().get<std::string>();
    };
    const std::string seal = item["encrypted_content"].text_or("");
    for (const std::string & text : { joined("content"), unsealed(seal), joined("summary") }) {
        if (!text.empty()) {
            out.add_thinking(text);
            return;
        }
    }
    if (!seal.empty()) {
        out.left_out.insert("encrypted_content");
    }
}

// A tool that the request offers anyway has been in the prompt from the start.
content search_result(const field & found, const std::set<std::string> & offered, request & out) {
    const std::vector<std::string> names = read_tool_list(found, out);

    content parts("Tools found: " + string_join(names, ", "));
    for (const std::string & name : names) {
        parts.add_text(offered.count(name) ? "" : out.show_found(name));
    }
    return parts;
}

void read_item(const field & item, const std::set<std::string> & offered, request & out) {
    const std::string type = item["type"].text_or(item["id"] && !item["role"] ? "item_reference" : "message");
    const std::string id   = item["call_id"].text_or("");
    const auto        name = [&] {
        return tool{ tool::FUNCTION, item["name"].text(), item["namespace"].text_or("") }.name_for_model();
    };
    if (type == "message") {
        const std::string role = item["role"].one_of({ "system", "developer", "user", "assistant" });
        out.add_message(role, role == "assistant" && !item["content"] ? content() : item_content(item["content"]));
    } else if (type == "reasoning") {
        read_reasoning(item, out);
    } else if (type == "function_call") {
        out.add_call(id, name(), arguments_text(item["arguments"]));
    } else if (type == "custom_tool_call") {
        out.add_call(id, name(), custom_arguments(item["input"]));
    } else if (type == "tool_search_call") {
        out.add_call(id, TOOL_SEARCH, arguments_text(item["arguments"]));
    } else if (type == "function_call_output" || type == "custom_tool_call_output") {
        const auto data = result_as_data(item["output"]);
        out.add_result(id, item["name"] ? name() : "", data ? content(*data) : item_content(item["output"]));
    } else if (type == "tool_search_output") {
        out.add_result(id, "", search_result(item["tools"], offered, out));
    } else if (type == "additional_tools") {
        read_tool_list(item["tools"], out);
    } else if (type == "item_reference") {
        item.refuse(std::string("is an item_reference, but ") + STATELESS);
    } else {
        item["type"].refuse_value();
    }
}

void read_items(const field & body, request & out) {
    std::set<std::string> offered;
    for (const auto & entry : out.tools) {
        offered.insert(entry.first);
    }
    const std::vector<field> items         = body["input"].items();
    size_t                   thinking_from = 0;
    if (const field context = body["reasoning"]["context"];
        context && context.one_of({ "auto", "all_turns", "current_turn" }) == "current_turn") {
        for (size_t at = 0; at < items.size(); ++at) {
            thinking_from = items[at]["role"].value() == "user" ? at : thinking_from;
        }
    }
    for (size_t at = 0; at < items.size(); ++at) {
        if (at >= thinking_from || items[at]["type"].value() != "reasoning") {
            read_item(items[at], offered, out);
        }
    }
}

void read_responses_choice(const field & choice, request & out) {
    if (choice.is_text()) {
        choice.one_of({ "none", "auto", "required" });
    } else if (choice && choice["type"].one_of({ "function", "custom", "allowed_tools" }) == "allowed_tools") {
        std::vector<field> names;
        for (const field & entry : choice["tools"].items()) {
            if (!out.left_out.count(entry["type"].text())) {
                names.push_back(entry[entry["name"] ? "name" : "type"]);
            }
        }
        out.allow_tools(names, choice["mode"].one_of({ "auto", "required" }));
    } else if (choice) {
        out.force_tool(choice["function"] ? choice["function"]["name"] : choice["name"]);
    }
}

}  // namespace

bool includes(const request & asked, const std::string & wanted) {
    for (const field & entry : field(asked.original)["include"].items()) {
        if (entry.text() == wanted) {
            return true;
        }
    }
    return false;
}

request read_responses(const json & given) {
    const field body(given);
    request     out(given);

    for (const char * key : { "previous_response_id", "conversation", "prompt", "background", "background_options" }) {
        body[key].refuse_if_used(STATELESS);
    }
    body["moderation"].refuse_if_used("this server has no moderation model.");
    body["personality"].refuse_if_used("describe it in 'instructions'.");
    body["prompt_cache_options"]["prewarm"].refuse_if_used("to fill the cache, set 'max_output_tokens' to 0.");
    body["reasoning"]["experimental"].refuse_if_used("the model thinks within one reply.");
    if (const field mode = body["reasoning"]["mode"]) {
        mode.one_of({ "standard" });
    }
    for (const char * key : { "input", "instructions", "max_output_tokens", "reasoning", "text", "top_logprobs" }) {
        out.chat.erase(key);
    }
    if (const field limit = body["max_output_tokens"]) {
        out.chat["max_tokens"] = limit.integer();
    }
    if (const field effort = body["reasoning"]["effort"]) {
        out.chat["reasoning_effort"] = effort.text();
    }
    if (includes(out, "message.output_text.logprobs") ||
        (body["top_logprobs"] && body["top_logprobs"].integer() != 0)) {
        out.set_logprobs(body["top_logprobs"]);
    }
    const field format = body["text"]["format"];
    if (!format.is_unused() && format["type"].one_of({ "text", "json_object", "json_schema" }) != "text") {
        out.set_schema(format["schema"], format["description"].text_or(""));
    } else if (!format.is_unused()) {
        out.chat["response_format"] = format.object();  // it overrides the server's default schema
    }
    out.set_verbosity(body["text"]["verbosity"]);

    read_tool_list(body["tools"], out);
    if (!body["instructions"].is_unused()) {
        out.add_message("system", content(body["instructions"].text()));
    }
    if (body["input"].is_text()) {
        out.add_message("user", content(body["input"].text()));
    } else {
        read_items(body, out);
    }
    read_responses_choice(body["tool_choice"], out);
    out.finish(body["input"]);
    return out;
}

}  // namespace dspark::apis
