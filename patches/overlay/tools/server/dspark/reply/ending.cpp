#include "ending.h"

#include "dspark/chat/reply-check.h"

#include <algorithm>

namespace dspark {

namespace {

// A limit may have left half a character at the end, which a stream never sends.
void drop_cut_character(common_chat_input & generated) {
    const std::string & text  = generated.text;
    const size_t        start = validate_utf8(text);
    if (start < text.size() &&
        std::all_of(text.begin() + start + 1, text.end(), [](char c) { return (c & 0xc0) == 0x80; })) {
        generated.truncate(start);
    }
}

}  // namespace

finished_reply::finished_reply(server_task_result_cmpl_final && result,
                               const common_chat_input &        streamed,
                               size_t                           n_sent_bytes) :
    server_task_result_cmpl_final(std::move(result)),
    generated(stream ? streamed : content) {
    drop_cut_character(generated);
    // A stream still owes the text that it held back as the possible start of a stop string.
    content = stream ? generated.substr(std::min(n_sent_bytes, generated.size())) : generated;
}

void finished_reply::update(task_result_state & state) {
    server_task_result_cmpl_final::update(state);
    check();
    n_thinking = count_thinking();
    if (res_type == TASK_RESPONSE_TYPE_OAI_CHAT && !stream) {
        leave_out_prefill();
    }
}

// A reply that ends within a call counts as cut off.
void finished_reply::check() {
    if (stop != STOP_TYPE_EOS && stop != STOP_TYPE_WORD) {
        return;
    }
    // The APIs tell a stop string from a finished call, though only in a reply's first choice.
    const auto & calls        = oaicompat_msg.tool_calls;
    const bool   is_explained = stop == STOP_TYPE_WORD && index == 0;
    if (!is_explained && std::any_of(calls.begin(), calls.end(), is_cut)) {
        stop = STOP_TYPE_LIMIT;
    }
    if (generation_params.dspark.check) {
        generation_params.dspark.check->require_kept(oaicompat_msg);
    }
}

// A whole reply is what its stream would add up to.
void finished_reply::leave_out_prefill() {
    common_chat_msg message;
    message.role       = "assistant";
    message.tool_calls = oaicompat_msg.tool_calls;
    for (const common_chat_msg_diff & diff : oaicompat_msg_diffs) {
        message.reasoning_content += diff.reasoning_content_delta;
        message.content += diff.content_delta;
    }
    oaicompat_msg = message;
    if (message.empty()) {
        content = {};  // or llama.cpp would send the unparsed text
    }
}

// The tokens up to the end of the thinking.
int finished_reply::count_thinking() const {
    const std::string & thinking = oaicompat_msg.reasoning_content;
    const size_t        start    = thinking.empty() ? std::string::npos : generated.text.find(thinking);
    if (start == std::string::npos) {
        return 0;
    }
    return std::count_if(generated.tokens.begin(), generated.tokens.begin() + start + thinking.size(),
                         [](llama_token token) { return token != LLAMA_TOKEN_NULL; });
}

void finished_reply::add_notices(json & reply) const {
    if (has_looped) {
        reply["stopped"] = "repetition";
    }
    if (is_thinking_cut) {
        reply["thinking_cut"] = true;
    }
    if (res_type != TASK_RESPONSE_TYPE_OAI_CHAT) {
        return;
    }
    if (truncated) {
        reply["truncated"] = true;
    }
    if (!stopping_word.empty()) {
        reply["stopping_word"] = stopping_word;
    }
    if (reply.contains("usage")) {
        reply["usage"]["completion_tokens_details"]["reasoning_tokens"] = n_thinking;
    }
}

// A whole reply, or the final chunks of its stream.
json finished_reply::to_json() {
    json reply = server_task_result_cmpl_final::to_json();
    if (reply.is_object()) {
        add_notices(reply);
    } else {
        for (json & chunk : reply) {
            add_notices(chunk);
        }
    }
    return reply;
}

}  // namespace dspark
