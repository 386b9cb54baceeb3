// The values of `format` that are enforced, as patterns, so that the grammar and the validator agree.
#pragma once

#include <string>

namespace dspark {

// Empty for a format that only describes, such as "password".
std::string format_pattern(const std::string & format);

}  // namespace dspark
