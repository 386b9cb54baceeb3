#include "minicpm5.h"

#include "chat-auto-parser.h"
#include "minicpm5-format.h"
#include "reply-check.h"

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

}  // namespace dspark
