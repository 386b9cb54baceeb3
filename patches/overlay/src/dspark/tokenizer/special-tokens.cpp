// Finds the special tokens in a text. llama.cpp's own search takes time that is quadratic in their number.
#include "dspark/hooks.h"
#include "llama-vocab.h"

#include <cctype>

namespace dspark::hooks {

namespace {

void split_part(std::string_view                text,
                text_part                       part,
                llama_token                     token,
                const llama_vocab::token_data & data,
                std::vector<text_part> &        parts) {
    const auto is_space = [&](size_t at) {
        return std::isspace(static_cast<unsigned char>(text[at]));
    };
    const size_t end  = part.offset + part.length;
    size_t       from = part.offset;
    for (size_t match; (match = text.substr(0, end).find(data.text, from)) != text.npos;) {
        size_t before = match;
        while (data.attr & LLAMA_TOKEN_ATTR_LSTRIP && before > from && is_space(before - 1)) {
            before--;
        }
        if (before > from) {
            parts.push_back({ from, before - from });
        }
        parts.push_back({ match, data.text.size(), token });
        from = match + data.text.size();
        while (data.attr & LLAMA_TOKEN_ATTR_RSTRIP && from < end && is_space(from)) {
            from++;
        }
    }
    if (from < end) {
        parts.push_back({ from, end - from });
    }
}

}  // namespace

std::vector<text_part> split_at_special_tokens(const llama_vocab &              vocab,
                                               const std::vector<llama_token> & special,
                                               std::string_view                 text,
                                               bool                             takes_control) {
    std::vector<text_part> parts(!text.empty(), { 0, text.size() }), finer;
    for (const llama_token token : special) {
        const auto & data       = vocab.get_token_data(token);
        const bool   is_control = data.attr & (LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_UNKNOWN);
        if (data.text.empty() || (is_control && !takes_control)) {
            continue;
        }
        finer.clear();
        for (const text_part & part : parts) {
            part.token == LLAMA_TOKEN_NULL ? split_part(text, part, token, data, finer) : finer.push_back(part);
        }
        parts.swap(finer);
    }
    return parts;
}

}  // namespace dspark::hooks
