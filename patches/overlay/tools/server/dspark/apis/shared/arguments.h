// The arguments of a tool call, which a limit may have cut off anywhere.
#pragma once

#include "fields.h"

namespace dspark::apis {

// An object with all that can be read, as templates need one. Text that is no object becomes its member "arguments".
json mended_arguments(const std::string & text);

// Without a string that was cut off, as Anthropic's clients read a stream.
json finished_arguments(const std::string & text);

// The free text that a custom tool was called with, which the model writes as one parameter.
constexpr const char * CUSTOM_INPUT = "input";

std::string custom_input(const std::string & arguments);

}  // namespace dspark::apis
