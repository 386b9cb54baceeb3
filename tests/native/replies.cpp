// The engine's grammar, parser and check of a chat reply, for ctypes. Each function takes and gives JSON.
#include "dspark/chat/reply-check.h"

using json = common_json;

template <typename action> static const char * answer(const char * request, const action & act) {
    static std::string text;
    try {
        text = act(json::parse(request)).dump_safe();
    } catch (const std::exception & error) {
        text = json::object({ { "error", error.what() } }).dump_safe();
    }
    return text.c_str();
}

static json as_json(const common_chat_msg & message) {
    json calls = json::array();
    for (const common_chat_tool_call & call : message.tool_calls) {
        calls.push_back(json::array({ call.name, call.arguments }));
    }
    return { { "thinking", message.reasoning_content }, { "text", message.content }, { "calls", calls } };
}

static const common_chat_templates * templates_of(const std::string & source) {
    static std::map<std::string, common_chat_templates_ptr> known;
    if (!known.count(source)) {
        known[source] = common_chat_templates_init(nullptr, source);
    }
    return known.at(source).get();
}

extern "C" {

// For each of the request's "texts", the error, or null.
const char * check_texts(const char * given) {
    return answer(given, [](const json & request) {
        const dspark::reply_check check(request);

        json errors = json::array();
        for (const json & text : request.at("texts")) {
            common_chat_msg reply;
            reply.content = text.get<std::string>();
            try {
                check.require_kept(reply);
                errors.push_back(nullptr);
            } catch (const std::runtime_error & error) {
                errors.push_back(error.what());
            }
        }
        return json::object({ { "errors", errors } });
    });
}

// The request's grammar, and the message after each of its "pieces" and at the end.
const char * read_pieces(const char * given) {
    return answer(given, [](const json & request) {
        common_chat_templates_inputs inputs;
        inputs.messages            = common_chat_msgs_parse_oaicompat(request.at("messages"));
        inputs.tools               = common_chat_tools_parse_oaicompat(request.at("tools"));
        inputs.tool_choice         = common_chat_tool_choice_parse_oaicompat(request.value("tool_choice", "auto"));
        inputs.enable_thinking     = request.value("thinks", false);
        inputs.parallel_tool_calls = true;
        inputs.reasoning_format    = COMMON_REASONING_FORMAT_DEEPSEEK;
        inputs.chat_template_kwargs[dspark::STRICT_TOOLS] = dspark::strict_tools_of(request).dump();

        common_chat_session session(templates_of(request.at("template")), nullptr, inputs);
        json                messages = json::array();
        for (const json & piece : request.at("pieces")) {
            messages.push_back(as_json(session.feed(common_chat_input(piece.get<std::string>()))));
        }
        messages.push_back(as_json(session.finish()));
        return json::object({
            { "grammar", session.grammar() }, { "start", session.generation_prompt() }, { "messages", messages } });
    });
}
}
