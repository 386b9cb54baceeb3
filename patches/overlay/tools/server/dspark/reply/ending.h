// How a reply ends: its last bytes, and what the client is told about the cause.
#pragma once

#include "dspark/chat/reply-check.h"
#include "server-common.h"

struct server_task_result_cmpl_final;

namespace dspark {

struct reply_ending {
    bool              has_looped      = false;
    bool              is_thinking_cut = false;
    common_chat_input generated;  // all of the reply, streamed or not
};

// Drops half a character that a limit has left at the end, which a stream never sends.
void drop_cut_character(common_chat_input & generated);

// Throws for a finished reply that breaks its schema. One that ends within a call counts as cut off.
void check_reply(server_task_result_cmpl_final & result);

// What a stream of this reply adds up to. Unlike the parsed message, it leaves out a prefill.
common_chat_msg whole_message(const server_task_result_cmpl_final & result);

// Adds the notices to a whole reply, or to the final chunks of its stream.
json with_notices(const server_task_result_cmpl_final & result, json reply);

}  // namespace dspark
