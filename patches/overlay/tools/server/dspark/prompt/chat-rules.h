// What a chat request needs from the model's template and vocabulary. All throw std::invalid_argument if it cannot be met.
#pragma once

#include "server-common.h"

namespace dspark {

// Before the template runs.
void settle_request(json & body, const server_chat_params & options);

// A chat request lists under this key the tools whose definitions are in its messages.
constexpr const char * FOUND_TOOLS = "dspark_found_tools";

// The template shows only the others, so the prompt's start stays as it was before they were found. All can be called.
void hide_found_tools(const json & body, common_chat_templates_inputs & inputs);

// After the template. Most parsers let a response format push the tools aside.
void require_tool_grammar(const common_chat_templates_inputs & inputs, const common_chat_session & session);

// For any completion. The server would pass over a token that the model does not have.
void check_logit_bias(const json & body, const llama_vocab * vocab);

// Vocabularies mark some ordinary text as special, such as /think or <arguments>. Markers of the chat's structure are not text.
bool is_reply_text(const llama_vocab * vocab, llama_token token);

}  // namespace dspark
