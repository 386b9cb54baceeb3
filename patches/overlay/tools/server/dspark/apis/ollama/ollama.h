// Ollama's API.
#pragma once

#include "dspark/apis/shared/inner-server.h"

namespace dspark::apis {

request read_ollama_chat(const json & body);

// With `raw`, it is a request for the route of plain completions.
request read_ollama_generate(const json & body);

std::unique_ptr<reply> ollama_chat_reply(request asked);
std::unique_ptr<reply> ollama_generate_reply(request asked);

// The `context` by which a client of /api/generate goes on with a conversation: the bytes of its messages.
json context_of(const json & messages);

std::string ollama_time(std::time_t time);

server_http_res_ptr ollama_tags(const inner_server & server, const server_http_req & outer);
server_http_res_ptr ollama_ps(const inner_server & server, const server_http_req & outer);
server_http_res_ptr ollama_pull(const inner_server & server, const server_http_req & outer);
server_http_res_ptr ollama_show(const inner_server & server, const server_http_req & outer);

}  // namespace dspark::apis
