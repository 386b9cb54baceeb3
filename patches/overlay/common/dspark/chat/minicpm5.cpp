#include "minicpm5.h"

#include "chat-auto-parser.h"
#include "minicpm5-format.h"
#include "reply-check.h"

#include <algorithm>

namespace dspark {

common_chat_params with_minicpm5_calls(common_chat_params data, const autoparser::generation_params & inputs) {
    minicpm5::reply_rules asked;
    for (const json & tool : inputs.tools) {
        const json & function  = tool.at("function");
        const json & is_strict = member(member(inputs.extra_context, STRICT_TOOLS), function.at("name"));
        asked.tools.push_back(
            { function.at("name"), shaped_schema::usable(common_chat_tool_parameters(function)), is_strict == true });
    }
    asked.format             = inputs.json_schema.empty() ? nullptr : shaped_schema::usable(inputs.json_schema);
    asked.must_call          = inputs.tool_choice == COMMON_CHAT_TOOL_CHOICE_REQUIRED;
    asked.may_call_many      = inputs.parallel_tool_calls;
    asked.is_continued       = inputs.has_continuation();
    asked.separates_thinking = inputs.reasoning_format != COMMON_REASONING_FORMAT_NONE;

    asked.continues_after_newline = asked.is_continued && string_ends_with(inputs.continue_msg.render_content(), "\n");

    // As patterns, these are looked for in the text. A token as the trigger would hide the mark before it.
    data.grammar_triggers = {
        { COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN, "<function"                                    },
        { COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN, minicpm5::CODE_MARK + std::string("<function") }
    };
    data.grammar_lazy       = asked.is_free_text();
    data.grammar            = minicpm5::reply_grammar(asked);
    data.parser.replacement = [asked = std::make_shared<const minicpm5::reply_rules>(std::move(asked))](
                                  const std::string & text, bool is_partial) {
        return minicpm5::read_reply(*asked, text, is_partial);
    };
    return data;
}

minicpm5_replies::minicpm5_replies(const json & tools) : asked(std::make_shared<minicpm5::reply_rules>()) {
    for (const json & tool : tools) {
        if (const json & function = member(tool, "function"); member(function, "name").is_string()) {
            functions.emplace(function.at("name"), &function);
        }
    }
}

void minicpm5_replies::offer_called(const std::string & turn) {
    for (const auto & entry : functions) {
        const auto is_it = [&](const minicpm5::offered_tool & tool) {
            return tool.name == entry.first;
        };
        if (std::none_of(asked->tools.begin(), asked->tools.end(), is_it) &&
            turn.find(minicpm5::CALL + entry.first + minicpm5::NAME_END) != turn.npos) {
            asked->tools.push_back(
                { entry.first, shaped_schema::usable(common_chat_tool_parameters(*entry.second)), false });
        }
    }
}

// Empty if its arguments cannot be read.
std::string minicpm5_replies::meaning_of(const common_chat_tool_call & call) const {
    const json arguments = json::parse_no_throw(call.arguments);
    const auto function  = functions.find(call.name);
    if (!arguments.is_object() || function == functions.end()) {
        return "";
    }
    const json & listed = member(member(*function->second, "parameters"), "properties");
    json         chosen = json::object();
    for (const auto & [name, value] : arguments.items()) {
        const json & schema = member(listed, name);
        if (!schema.contains("default") || canonical(schema.at("default")) != canonical(value)) {
            chosen[name] = value;
        }
    }
    return call.name + minicpm5::NAME_END + canonical(chosen);
}

bool minicpm5_replies::are_same(const std::string & one, const std::string & other) {
    const auto has_thinking_block = [](const std::string & turn) {
        return turn.find(minicpm5::THINK_END) != turn.npos;
    };
    if (has_thinking_block(one) != has_thinking_block(other)) {  // some templates leave out even an empty one
        return false;
    }
    offer_called(one);
    const auto first = minicpm5::read_whole_turn(*asked, one), second = minicpm5::read_whole_turn(*asked, other);
    return first && second && first->reasoning_content == second->reasoning_content &&
           first->content == second->content &&
           std::equal(first->tool_calls.begin(), first->tool_calls.end(), second->tool_calls.begin(),
                      second->tool_calls.end(), [&](const auto & a, const auto & b) {
                          const std::string meaning = meaning_of(a);
                          return !meaning.empty() && meaning == meaning_of(b);
                      });
}

}  // namespace dspark
