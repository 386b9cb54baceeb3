#include "reply-check.h"

#include "dspark/schema/grammar.h"

namespace dspark {

namespace {

bool is_strict_tool(const json & tool) {
    const json & function = member(tool, "function");
    return member(function, "strict") == true && member(function, "name").is_string();
}

void require_valid(const shaped_schema & shaped, const std::string & text, const std::string & subject) {
    std::string cause = "it is not whole JSON";
    try {
        if (const json value = json::parse_no_throw(text); !value.is_discarded()) {
            work_budget budget(50'000'000, "it takes too long to check");
            const auto  found = validator(budget).check(shaped.source.root(), value);
            if (!found) {
                return;
            }
            cause = found->described();
        }
    } catch (const std::invalid_argument & error) {
        cause = error.what();
    }
    throw std::runtime_error(subject + " does not keep to its schema: " + cause +
                             ". Ask again, say that rule in the prompt, or loosen the schema.");
}

}  // namespace

json strict_tools_of(const json & request) {
    json names = json::object();
    for (const json & tool : member(request, "tools")) {
        if (is_strict_tool(tool)) {
            names[tool.at("function").at("name").get<std::string>()] = true;
        }
    }
    return names;
}

bool is_cut(const common_chat_tool_call & call) {
    return !json::parse_no_throw(call.arguments).is_object();
}

reply_check::reply_check(const json & request) {
    // A grammar is written only to meet the refusals that it has.
    grammar_writer writer(grammar_writer::JSON_ONLY, /* is_strict = */ true);
    const auto     obeyed = [&](const json & given) {
        const auto shaped = shaped_schema::whole(given);
        writer.value(*shaped->root);
        return shaped;
    };
    const json & given =
        member(request, request.contains(REPLY_SCHEMA) || request.contains("grammar") ? REPLY_SCHEMA : "json_schema");
    format = given.is_null() ? nullptr : obeyed(given);

    std::vector<std::shared_ptr<const shaped_schema>> written;  // two tools can have one name
    for (const json & tool : member(request, "tools")) {
        if (is_strict_tool(tool) && member(request, "tool_choice") != "none") {
            const std::string name = tool.at("function").at("name");
            try {
                tools[name] = written.emplace_back(obeyed(common_chat_tool_parameters(tool.at("function"))));
                if (!(written.back()->root->types & TYPE_OBJECT)) {
                    throw std::invalid_argument("Its schema's `type` must allow an object.");
                }
            } catch (const std::invalid_argument & cause) {
                throw std::invalid_argument("The tool '" + name + "' cannot be strict. " + cause.what());
            }
        }
    }
}

void reply_check::require_kept(const common_chat_msg & reply) const {
    for (const common_chat_tool_call & call : reply.tool_calls) {
        if (tools.count(call.name) && !is_cut(call)) {
            require_valid(*tools.at(call.name), call.arguments, "The call of '" + call.name + "'");
        }
    }
    if (format && reply.tool_calls.empty()) {
        // With a reasoning_format of "none", thinking stays in the text.
        const std::string end = "</think>";
        const size_t      at  = string_starts_with(reply.content, "<think>") ? reply.content.find(end) : end.npos;
        require_valid(*format, reply.content.substr(at == end.npos ? 0 : at + end.size()), "The reply");
    }
}

}  // namespace dspark
