// OpenAI's older API, which continues a plain text.
#pragma once

#include "dspark/apis/shared/inner-server.h"

namespace dspark::apis {

server_http_res_ptr openai_completions(const inner_server & server, const server_http_req & outer);

}  // namespace dspark::apis
