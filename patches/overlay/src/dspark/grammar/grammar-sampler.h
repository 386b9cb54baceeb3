// A grammar's sampler whose time and memory for a token are bounded. Stock's can take hours over an ambiguous grammar.
#pragma once

#include "llama.h"

#include <string>
#include <utility>
#include <vector>

namespace dspark {

// This, and applying or accepting, throw std::invalid_argument with the cause. A lazy grammar waits for a trigger.
LLAMA_API llama_sampler * make_grammar_sampler(const llama_vocab *              vocab,
                                               const std::string &              grammar,
                                               bool                             is_lazy,
                                               const std::vector<std::string> & trigger_patterns,
                                               const std::vector<llama_token> & trigger_tokens);

// The first and last of each run of characters in these categories of unicode_cpt_flags.
LLAMA_API std::vector<std::pair<uint32_t, uint32_t>> unicode_ranges(uint16_t categories);

}  // namespace dspark
