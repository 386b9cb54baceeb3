// The pre-tokenizers that dspark converts, by hand. std::regex recurses once for each character of a match.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace dspark {

class word_splitter {
  public:
    using characters = std::vector<uint32_t>;

    // Nothing for patterns that it does not know.
    static std::optional<word_splitter> of(const std::vector<std::string> & patterns);

    // Reports each word's start and end, in order. The words cover the text.
    void split(const characters & text, const std::function<void(size_t, size_t)> & on_word) const;

  private:
    size_t n_digits_apart = 0;  // if a first pattern cuts out groups of digits, their length
    size_t n_digits_word  = 0;  // the longest number in Llama 3's pattern, or 0 for GPT-2's pattern
};

}  // namespace dspark
