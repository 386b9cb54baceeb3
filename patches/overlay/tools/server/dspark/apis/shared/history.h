// The past turns of a conversation, in the ways that clients send them.
#pragma once

#include "fields.h"

#include <optional>

namespace dspark::apis {

// Templates show no ids, so a model can pair a result with its call only by position. This puts the results in the
// order of their calls, and fills the gap where a call has none. `source` is the field that an error names.
json with_results_in_order(const json & messages, const field & source);

// A message's thinking, under any of the keys that clients keep it in.
std::string thinking_in(const field & message);

// As JSON text, a tool's result that is data and not text or a list of parts.
std::optional<std::string> result_as_data(const field & result);

// As JSON text, whether the client sent that or the object itself.
std::string arguments_text(const field & arguments);

}  // namespace dspark::apis
