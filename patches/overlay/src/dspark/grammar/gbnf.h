// Reads GBNF. A repetition is kept as a count and never written out, so the rules are as large as their text.
#pragma once

#include "llama.h"

#include <string>
#include <vector>

namespace dspark {

struct gbnf {
    static constexpr uint32_t UNBOUNDED = UINT32_MAX;

    // Inclusive, sorted and apart.
    using ranges = std::vector<std::pair<uint32_t, uint32_t>>;

    enum symbol_kind : uint32_t {
        END,         // of an alternative
        CHARACTER,   // the value is its code point
        CHARACTERS,  // an index into sets
        TOKENS,      // likewise
        RULE,        // an index into rules
        REPEAT,      // an index into repeats
    };

    struct symbol {
        symbol_kind kind;
        uint32_t    value;
    };

    struct repeat {
        uint32_t rule, least, most;
    };

    std::vector<symbol>                symbols;
    std::vector<std::vector<uint32_t>> rules;  // where each alternative starts in symbols
    std::vector<ranges>                sets;
    std::vector<repeat>                repeats;
    ranges                             named_tokens;  // which never match as characters
    uint32_t                           root = 0;

    // Throws std::invalid_argument with the cause.
    static gbnf parse(const llama_vocab * vocab, const std::string & text);

    static bool contains(const ranges & set, uint32_t value);
};

}  // namespace dspark
