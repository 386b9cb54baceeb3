#include "spelling.h"

#include <algorithm>

namespace dspark {

namespace {

constexpr size_t SPELLING_CONTEXT = 24;  // bytes

bool is_within_character(char byte) {
    return (byte & 0xc0) == 0x80;
}

std::string_view without_cut_character(std::string_view text) {
    for (size_t n_bytes = 1; n_bytes <= std::min<size_t>(3, text.size()); ++n_bytes) {
        const uint8_t byte = text[text.size() - n_bytes];
        if (!is_within_character(byte)) {
            const size_t n_needed = byte >= 0xf0 ? 4 : byte >= 0xe0 ? 3 : byte >= 0xc0 ? 2 : 1;
            return text.substr(0, text.size() - (n_bytes < n_needed ? n_bytes : 0));
        }
    }
    return text;
}

}  // namespace

size_t token_spelling::size_of(int32_t token) const {
    std::string text;
    append_text(token, text);
    return text.size();
}

// From the back, since some tokenizers put a space in front.
token_list token_spelling::ending_in(std::string_view text, size_t from) const {
    const token_list tokens = tokenize(text);
    auto             first  = tokens.end();
    for (std::string piece; text.size() > from && first != tokens.begin(); text.remove_suffix(piece.size())) {
        piece.clear();
        append_text(*--first, piece);
        if (piece.size() > text.size() - from || text.substr(text.size() - piece.size()) != piece) {
            return {};
        }
    }
    return text.size() == from ? token_list(first, tokens.end()) : token_list();
}

token_spelling::spelled token_spelling::spell(std::string_view text, size_t from) const {
    text = without_cut_character(text);
    if (text.size() <= from) {
        return {};
    }
    size_t start = from - std::min(from, SPELLING_CONTEXT);
    while (start < from && is_within_character(text[start])) {
        ++start;
    }
    if (token_list tokens = ending_in(text.substr(start), from - start); !tokens.empty()) {
        return { std::move(tokens), true };
    }
    return { ending_in(text.substr(from), 0), false };
}

}  // namespace dspark
