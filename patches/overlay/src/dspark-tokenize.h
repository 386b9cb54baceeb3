// Byte-level BPE, one word at a time. Stock holds several copies of all words, at about 50 times the text's size.
#pragma once

#include "llama-vocab.h"

// Appends the tokens of a text without special tokens. False if dspark_splitter does not know the patterns.
bool dspark_tokenize(const llama_vocab &              vocab,
                     const std::vector<std::string> & patterns,
                     const std::string &              text,
                     std::vector<llama_token> &       output);
