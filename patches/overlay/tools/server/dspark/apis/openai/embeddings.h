// OpenAI's and Ollama's routes for embeddings, and the route that ranks documents.
#pragma once

#include "dspark/apis/shared/inner-server.h"

namespace dspark::apis {

server_http_res_ptr openai_embeddings(const inner_server & server, const server_http_req & outer);
server_http_res_ptr ranked_documents(const inner_server & server, const server_http_req & outer);
server_http_res_ptr ollama_embed(const inner_server & server, const server_http_req & outer);

// The older route, for one prompt.
server_http_res_ptr ollama_embeddings(const inner_server & server, const server_http_req & outer);

}  // namespace dspark::apis
