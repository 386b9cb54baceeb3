// MiniCPM5's tool calls: <function name="f"><param name="p">value</param></function>. Text is written as it is, or in
// CDATA. Any other value is JSON, or a Python literal, since the template shows past calls in that form.
#pragma once

#include "chat.h"

namespace autoparser {
struct generation_params;
}

namespace dspark {

// Adds the grammar and the parser of a request that may call tools.
common_chat_params with_minicpm5_calls(common_chat_params data, const autoparser::generation_params & inputs);

}  // namespace dspark
