// Splits text by a pre-tokenizer's pattern as std::regex would, in linear time and without recursing for each character.
#pragma once

#include <string>
#include <vector>

namespace dspark {

// `lengths` cuts the text into pieces, and the result cuts each again around every match. Throws std::runtime_error for
// syntax that no pre-tokenizer has used so far.
template <typename Char>
std::vector<size_t> split_by_pattern(const std::basic_string<Char> & text,
                                     const std::basic_string<Char> & pattern,
                                     const std::vector<size_t> &     lengths);

}  // namespace dspark
