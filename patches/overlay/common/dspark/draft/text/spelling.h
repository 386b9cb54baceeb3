// What the sources of a proposal need of a vocabulary.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace dspark {

using token_list = std::vector<int32_t>;

class token_spelling {
  public:
    struct spelled {
        token_list tokens;
        bool       is_natural = true;  // false if the tokenizer would have joined the text to what precedes it
    };

    virtual ~token_spelling() = default;

    virtual void append_text(int32_t token, std::string & text) const = 0;

    // The tokens of `text` from the offset `from`, where a token has ended. None if they would not give the same bytes.
    spelled spell(std::string_view text, size_t from) const;

    size_t size_of(int32_t token) const;

  protected:
    virtual token_list tokenize(std::string_view text) const = 0;

  private:
    token_list ending_in(std::string_view text, size_t from) const;
};

}  // namespace dspark
