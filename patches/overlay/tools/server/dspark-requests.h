// Fields of the OpenAI and Anthropic APIs that the server would otherwise ignore.
#pragma once

#include "server-common.h"

// Rewrites a chat request in the terms that the server knows. Throws std::invalid_argument if it cannot be met.
void dspark_settle_request(json & body, const server_chat_params & options);

// Carries `tool_choice` and `thinking` over from an Anthropic request.
void dspark_convert_anthropic(const json & body, json & converted);
