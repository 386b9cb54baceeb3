// llama.cpp's cutting of a text into words, for ctypes. It is linked with the engine, or with stock's unicode.cpp.
#include "unicode.h"

// Returns the number of words, and writes the bytes in each.
extern "C" int word_lengths(const char * pattern, const char * text, int n_bytes, int * lengths) {
    int count = 0;
    for (const std::string & word : unicode_regex_split(std::string(text, n_bytes), { pattern }, false)) {
        if (!word.empty()) {
            lengths[count++] = word.size();
        }
    }
    return count;
}
