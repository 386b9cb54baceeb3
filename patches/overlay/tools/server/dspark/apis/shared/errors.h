// Errors in the form of the API that was asked, with remedies in dspark's own options.
#pragma once

#include "fields.h"

#include <optional>

namespace dspark::apis {

// In llama-server's form, which is OpenAI's with the HTTP status for a code.
json error_of(int status, const std::string & message);

// The body that holds it.
json error_object(const json & error);

int status_of(const json & error);

// Thrown to answer with this error.
struct failure {
    json error;
};

json with_our_remedies(json error);

// With OpenAI's code for a prompt that is too long.
json openai_error(json error);
json anthropic_error(const json & error);

bool is_ollama_route(const std::string & path);

// The body of any answer with a status of 400 or more; nothing if it is not an error that we know the form of.
std::optional<std::string> error_body(const std::string & path, int status, const std::string & body, int max_body_mib);

std::string forbidden_message(bool is_host_allowed, const std::string & host, const std::string & origin);

// What a router sends when it loses the model's process, before the answer or within a stream.
std::string lost_model_error(const std::string & cause, bool is_in_stream);

}  // namespace dspark::apis
