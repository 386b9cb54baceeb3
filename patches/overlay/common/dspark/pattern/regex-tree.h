// Reads a JSON schema's pattern: ECMAScript's regular expressions, without what no finite automaton can follow.
#pragma once

#include "dspark/bounds/work-budget.h"

#include <cstdint>
#include <string>
#include <vector>

namespace dspark {

struct regex_tree {
    static constexpr uint32_t UNBOUNDED      = UINT32_MAX;
    static constexpr uint32_t LAST_CHARACTER = 0x10ffff;

    // Inclusive, sorted and apart.
    using ranges = std::vector<std::pair<uint32_t, uint32_t>>;

    enum node_kind { CHARACTERS, SEQUENCE, CHOICE, REPEAT, START, END, BOUNDARY, NO_BOUNDARY, AHEAD, NOT_AHEAD };

    node_kind               kind       = SEQUENCE;
    std::vector<regex_tree> children   = {};
    ranges                  characters = {};
    uint32_t                least = 0, most = 0;

    // Throws std::invalid_argument with the cause alone.
    static regex_tree parse(const std::string & pattern, work_budget & budget);

    static ranges joined(ranges given);
    static ranges all_but(const ranges & set);
    static ranges word_characters();
};

}  // namespace dspark
