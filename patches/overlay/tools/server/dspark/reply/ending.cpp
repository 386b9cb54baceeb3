#include "ending.h"

#include "server-task.h"

#include <algorithm>

namespace dspark {

void drop_cut_character(common_chat_input & generated) {
    const std::string & text  = generated.text;
    const size_t        start = validate_utf8(text);
    if (start < text.size() &&
        std::all_of(text.begin() + start + 1, text.end(), [](char c) { return (c & 0xc0) == 0x80; })) {
        generated.truncate(start);
    }
}

void check_reply(server_task_result_cmpl_final & result) {
    if (result.stop != STOP_TYPE_EOS && result.stop != STOP_TYPE_WORD) {
        return;
    }
    // The APIs tell a stop string from a finished call, though only in a reply's first choice.
    const auto & calls        = result.oaicompat_msg.tool_calls;
    const bool   is_explained = result.stop == STOP_TYPE_WORD && result.index == 0;
    if (!is_explained && std::any_of(calls.begin(), calls.end(), dspark::is_cut)) {
        result.stop = STOP_TYPE_LIMIT;
    }
    if (result.generation_params.reply_check) {
        result.generation_params.reply_check->require_kept(result.oaicompat_msg);
    }
}

common_chat_msg whole_message(const server_task_result_cmpl_final & result) {
    common_chat_msg message;
    message.role       = "assistant";
    message.tool_calls = result.oaicompat_msg.tool_calls;
    for (const common_chat_msg_diff & diff : result.oaicompat_msg_diffs) {
        message.reasoning_content += diff.reasoning_content_delta;
        message.content += diff.content_delta;
    }
    return message;
}

// The tokens up to the end of the thinking.
static int count_thinking(const server_task_result_cmpl_final & result) {
    const common_chat_input & generated = result.ending.generated;
    const std::string &       thinking  = result.oaicompat_msg.reasoning_content;
    const size_t              start     = thinking.empty() ? std::string::npos : generated.text.find(thinking);
    if (start == std::string::npos) {
        return 0;
    }
    return std::count_if(generated.tokens.begin(), generated.tokens.begin() + start + thinking.size(),
                         [](llama_token token) { return token != LLAMA_TOKEN_NULL; });
}

static void add_notices(const server_task_result_cmpl_final & result, json & reply) {
    if (result.ending.has_looped) {
        reply["stopped"] = "repetition";
    }
    if (result.ending.is_thinking_cut) {
        reply["thinking_cut"] = true;
    }
    if (result.res_type != TASK_RESPONSE_TYPE_OAI_CHAT) {
        return;
    }
    if (result.truncated) {
        reply["truncated"] = true;
    }
    if (!result.stopping_word.empty()) {
        reply["stopping_word"] = result.stopping_word;
    }
    if (reply.contains("usage")) {
        reply["usage"]["completion_tokens_details"]["reasoning_tokens"] = count_thinking(result);
    }
}

json with_notices(const server_task_result_cmpl_final & result, json reply) {
    if (reply.is_object()) {
        add_notices(result, reply);
    } else {
        for (json & chunk : reply) {
            add_notices(result, chunk);
        }
    }
    return reply;
}

}  // namespace dspark
