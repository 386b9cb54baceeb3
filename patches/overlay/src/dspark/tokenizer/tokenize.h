// Byte-level BPE, one word at a time. Stock holds several copies of all words, at about 50 times the text's size.
#pragma once

#include "llama-vocab.h"

namespace dspark {

// Appends the tokens of a text without special tokens. False if word_splitter does not know the patterns.
bool tokenize_by_word(const llama_vocab &              vocab,
                      const std::vector<std::string> & patterns,
                      const std::string &              text,
                      std::vector<llama_token> &       output);

}  // namespace dspark
