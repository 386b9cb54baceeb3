// Follows a grammar. A state is the set of stacks that the text so far allows. Each state and each step from it is worked
// out once, when it is first needed, so a token mostly costs one look-up for each character.
#pragma once

#include "gbnf.h"

#include <deque>
#include <map>
#include <memory>
#include <unordered_map>

namespace dspark {

class grammar_automaton {
  public:
    using state_id = uint32_t;

    static constexpr state_id DEAD = 0;

    explicit grammar_automaton(std::shared_ptr<const gbnf> grammar);

    const std::shared_ptr<const gbnf> grammar;

    // Each of these throws std::invalid_argument once too much work has been done since renew_budget().
    state_id start();
    state_id after_character(state_id from, uint32_t character);
    state_id after_token_rule(state_id from, uint32_t token);
    state_id either(state_id a, state_id b);
    bool     allows_any(state_id from, uint32_t first_character, uint32_t last_character);
    state_id copy_of(const grammar_automaton & other, state_id theirs);

    bool can_end(state_id state) const;
    bool is_full() const;
    bool is_half_full() const;

    void renew_budget() { work = 0; }

  private:
    using stack_id = uint32_t;
    using stacks   = std::vector<stack_id>;

    // The top of a stack. Stacks share what lies below.
    struct frame {
        uint32_t position, n_repeats;
        stack_id below;

        bool operator==(const frame & other) const {
            return position == other.position && n_repeats == other.n_repeats && below == other.below;
        }
    };

    struct frame_hash {
        size_t operator()(const frame & top) const {
            return (top.position * 0x9e3779b1ull + top.below) * 0x85ebca6bull + top.n_repeats;
        }
    };

    static constexpr stack_id EMPTY   = 0;
    static constexpr state_id UNKNOWN = UINT32_MAX;

    // Characters that a state treats alike, from `first` up to the next span.
    struct span {
        uint32_t first;
        state_id next;
        stacks   matching;
    };

    struct state_entry {
        const stacks *             members;
        std::vector<span>          spans;
        stacks                     awaiting_token;
        std::map<stacks, state_id> after_tokens;
    };

    void spend(size_t n_steps, size_t n_bytes);

    stack_id      pushed(uint32_t position, uint32_t n_repeats, stack_id below);
    stack_id      advanced(stack_id stack);
    state_id      state_of(stacks pending);
    state_id      state_after(stacks matching);
    state_entry & prepared(state_id state);

    static size_t span_at(const state_entry & state, uint32_t character);

    std::vector<frame>                              frames;
    std::unordered_map<frame, stack_id, frame_hash> stack_ids;
    std::vector<uint32_t>                           last_visits;
    uint32_t                                        n_visits = 0;

    std::deque<state_entry>    states;
    std::map<stacks, state_id> state_ids;

    size_t work = 0, bytes = 0;
};

}  // namespace dspark
