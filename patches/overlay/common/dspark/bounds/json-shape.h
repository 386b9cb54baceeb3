// JSON that would take far more than its size suggests: copying recurses, and each key is compared with all before it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace dspark {

// Why the text is not to be parsed, or nullptr.
inline const char * json_refusal(const std::string & text) {
    constexpr size_t   MAX_DEPTH       = 512;
    constexpr uint64_t MAX_COMPARISONS = 20'000ull * 20'000 / 2;

    std::vector<uint32_t> n_keys;  // of each open array and object
    uint64_t              n_comparisons = 0;
    for (size_t at = 0; at < text.size(); at++) {
        const char c = text[at];
        if (c == '"') {
            for (at++; at < text.size() && text[at] != '"'; at++) {
                at += text[at] == '\\';
            }
        } else if (c == '[' || c == '{') {
            n_keys.push_back(0);
            if (n_keys.size() > MAX_DEPTH) {
                return "The JSON is nested more than 512 levels deep.";
            }
        } else if ((c == ']' || c == '}') && !n_keys.empty()) {
            n_keys.pop_back();
        } else if (c == ':' && !n_keys.empty() && (n_comparisons += n_keys.back()++) > MAX_COMPARISONS) {
            return "The JSON's objects have too many keys: the limit is 20,000 in one. Use arrays.";
        }
    }
    return nullptr;
}

}  // namespace dspark
