// OpenAI's older API, which continues a plain text.
#pragma once

#include "inner-server.h"

namespace dspark_apis {

server_http_res_ptr openai_completions(const inner_server & server, const server_http_req & outer);

}  // namespace dspark_apis
