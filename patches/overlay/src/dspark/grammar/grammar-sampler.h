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

// A sampler that stands where `original` does, for looking ahead. It has tables of its own, so its work never decides
// whether the original is refused as too ambiguous, and it takes those over from an `earlier` mirror. It waits for no
// trigger that is a pattern. Null if the original is not one of ours, or is too large to copy.
LLAMA_API llama_sampler * mirror_grammar(const llama_sampler * original, const llama_sampler * earlier);

// The bytes that may come next, in order, but no more than one over `most`. None if the text may end, or if the grammar
// is not in force or is too ambiguous.
LLAMA_API std::string next_bytes(const llama_sampler * grammar, size_t most);

// False, and nothing changes, if the byte is not allowed.
LLAMA_API bool follow_byte(llama_sampler * grammar, char byte);

// The first and last of each run of characters in these categories of unicode_cpt_flags.
LLAMA_API std::vector<std::pair<uint32_t, uint32_t>> unicode_ranges(uint16_t categories);

}  // namespace dspark
