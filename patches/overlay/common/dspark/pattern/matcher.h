// A deterministic automaton for patterns, built as it is walked. A state is a set of threads, and a lookahead is a state
// of its own that travels with its thread until it is decided.
#pragma once

#include "regex-tree.h"

#include <map>
#include <tuple>

namespace dspark {

class pattern_matcher {
  public:
    using state_id = uint32_t;

    // These two hold whatever follows.
    static constexpr state_id FAILED = 0, MATCHED = 1;

    // What assertions need to know of the character before.
    enum neighbour { EDGE, WORD, OTHER };

    // A string must hold a match of each pattern.
    pattern_matcher(const std::vector<regex_tree> & patterns, work_budget & budget);

    state_id start;

    // Characters that no part of any pattern tells apart. A letter is an index into these.
    std::vector<regex_tree::ranges> letters;

    state_id after(state_id state, neighbour before, uint32_t letter);

    bool can_end(state_id state, neighbour before) { return after(state, before, END_OF_TEXT) == MATCHED; }

    neighbour kind_of(uint32_t letter) const;
    uint32_t  letter_of(uint32_t character) const;

  private:
    static constexpr uint32_t END_OF_TEXT = UINT32_MAX;
    static constexpr uint32_t DONE        = 0;  // the node at a pattern's end

    struct node {
        regex_tree::node_kind kind;
        uint32_t              value;  // a set of characters, or the first node of a lookahead
        std::vector<uint32_t> next;
    };

    using lookahead = std::pair<state_id, bool>;                    // and whether it must match
    using thread    = std::pair<uint32_t, std::vector<lookahead>>;  // at a node

    uint32_t add(node added);
    uint32_t set_id(const regex_tree::ranges & set);
    uint32_t compile(const regex_tree & pattern, uint32_t next);
    void     find_letters();

    state_id state_of(std::vector<thread> threads);

    state_id state_at(uint32_t first_node) { return state_of({ thread(first_node, {}) }); }

    bool carry(std::vector<lookahead> & lookaheads, neighbour before, uint32_t letter);

    work_budget &                          budget;
    std::vector<node>                      nodes;
    std::map<regex_tree::ranges, uint32_t> set_ids;
    std::vector<std::vector<uint32_t>>     sets_of_letters;
    std::map<uint32_t, uint32_t>           letters_from;  // by the first character of a run
    bool                                   has_boundaries = false;

    std::map<std::vector<thread>, state_id>                       state_ids;
    std::vector<const std::vector<thread> *>                      states;
    std::map<std::tuple<state_id, neighbour, uint32_t>, state_id> steps;
};

}  // namespace dspark
