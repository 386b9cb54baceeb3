// Proposes the text that a grammar leaves no choice about: keys, tags, and the rest of a tool's or an enum's name.
#pragma once

#include "dspark/schedule/acceptance.h"
#include "spelling.h"

struct llama_sampler;

namespace dspark {

// A quick test, for a caller that would have to gather the text.
bool is_anything_forced(const llama_sampler * grammar);

// The tokens that would follow `text`, where the grammar stands. Optional white space is laid out as the text has it so
// far. They are only guesses, since the model may cut the same text into other tokens.
token_guesses guess_forced(const llama_sampler * grammar, std::string text, const token_spelling & spelling);

}  // namespace dspark
