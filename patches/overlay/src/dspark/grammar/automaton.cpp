#include "automaton.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace dspark {

namespace {

constexpr size_t MAX_WORK         = 4'000'000;  // for one token
constexpr size_t MAX_STACKS       = 100'000;    // in one state
constexpr size_t MOST_TABLE_BYTES = 32 << 20;   // beyond this, the next token starts with new tables

[[noreturn]] void refuse_ambiguity() {
    throw std::invalid_argument(
        "The grammar or schema is too ambiguous: too many of its alternatives fit the same text. Make them differ "
        "sooner, or use fewer.");
}

}  // namespace

grammar_automaton::grammar_automaton(std::shared_ptr<const gbnf> grammar) :
    grammar(std::move(grammar)),
    frames(1),
    last_visits(1) {
    state_of({});
}

void grammar_automaton::spend(size_t n_steps, size_t n_bytes) {
    work += n_steps + n_bytes / 16;
    bytes += n_bytes;
    if (work > MAX_WORK) {
        refuse_ambiguity();
    }
}

bool grammar_automaton::is_full() const {
    return bytes > MOST_TABLE_BYTES;
}

bool grammar_automaton::is_half_full() const {
    return bytes > MOST_TABLE_BYTES / 2;
}

bool grammar_automaton::can_end(state_id state) const {
    return state != DEAD && states[state].members->front() == EMPTY;
}

// A finished alternative is not kept, so that a rule which ends in another does not deepen the stack.
grammar_automaton::stack_id grammar_automaton::pushed(uint32_t position, uint32_t n_repeats, stack_id below) {
    if (grammar->symbols[position].kind == gbnf::END) {
        return below;
    }
    const frame top            = { position, n_repeats, below };
    const auto [found, is_new] = stack_ids.try_emplace(top, frames.size());
    if (is_new) {
        frames.push_back(top);
        last_visits.push_back(0);
        spend(0, 64);
    }
    return found->second;
}

grammar_automaton::stack_id grammar_automaton::advanced(stack_id stack) {
    return pushed(frames[stack].position + 1, 0, frames[stack].below);
}

// Expands the stacks until each is empty or has a terminal on top.
grammar_automaton::state_id grammar_automaton::state_of(stacks pending) {
    const auto enter = [&](uint32_t rule, stack_id below) {
        for (const uint32_t position : grammar->rules[rule]) {
            pending.push_back(pushed(position, 0, below));
        }
    };
    stacks members;
    for (n_visits++; !pending.empty();) {
        spend(1, 0);
        const stack_id stack = pending.back();
        pending.pop_back();
        if (std::exchange(last_visits[stack], n_visits) == n_visits) {
            continue;
        }
        const frame top          = frames[stack];
        const auto [kind, value] = grammar->symbols[top.position];
        if (stack == EMPTY || (kind != gbnf::RULE && kind != gbnf::REPEAT)) {
            members.push_back(stack);
        } else if (kind == gbnf::RULE) {
            enter(value, advanced(stack));
        } else {
            const auto [rule, least, most] = grammar->repeats[value];
            if (top.n_repeats >= least) {
                pending.push_back(advanced(stack));
            }
            if (top.n_repeats < most) {
                const uint32_t count = std::min(top.n_repeats + 1, most == gbnf::UNBOUNDED ? least : most);
                enter(rule, count == most ? advanced(stack) : pushed(top.position, count, top.below));
            }
        }
    }
    if (members.size() > MAX_STACKS) {
        refuse_ambiguity();
    }
    std::sort(members.begin(), members.end());
    const auto [found, is_new] = state_ids.try_emplace(members, states.size());
    if (is_new) {
        states.push_back({ &found->first, {}, {}, {} });
        spend(0, 200 + members.size() * sizeof(stack_id));
    }
    return found->second;
}

grammar_automaton::state_id grammar_automaton::state_after(stacks matching) {
    for (stack_id & stack : matching) {
        stack = advanced(stack);
    }
    return state_of(std::move(matching));
}

size_t grammar_automaton::span_at(const state_entry & state, uint32_t character) {
    const auto after = std::upper_bound(state.spans.begin(), state.spans.end(), character,
                                        [](uint32_t wanted, const span & other) { return wanted < other.first; });
    return after - state.spans.begin() - 1;
}

grammar_automaton::state_entry & grammar_automaton::prepared(state_id id) {
    if (!states[id].spans.empty()) {
        return states[id];
    }

    struct edge {
        uint32_t first, last;
        stack_id stack;
    };

    state_entry       state = states[id];
    std::vector<edge> edges;
    for (const stack_id stack : *state.members) {
        if (stack == EMPTY) {
            continue;
        }
        const auto [kind, value] = grammar->symbols[frames[stack].position];
        if (kind == gbnf::TOKENS) {
            state.awaiting_token.push_back(stack);
        } else if (kind == gbnf::CHARACTER) {
            edges.push_back({ value, value, stack });
        } else {
            spend(grammar->sets[value].size(), 0);
            for (const auto & [first, last] : grammar->sets[value]) {
                edges.push_back({ first, last, stack });
            }
        }
    }
    std::vector<uint32_t> bounds = { 0 };
    for (const edge & each : edges) {
        bounds.insert(bounds.end(), { each.first, each.last + 1 });
    }
    std::sort(bounds.begin(), bounds.end());
    bounds.erase(std::unique(bounds.begin(), bounds.end()), bounds.end());
    spend(state.members->size(), bounds.size() * 64);
    for (const uint32_t first : bounds) {
        state.spans.push_back({ first, DEAD, {} });
    }
    for (const edge & each : edges) {
        for (size_t i = span_at(state, each.first); state.spans[i].first <= each.last; i++) {
            spend(1, sizeof(stack_id));
            state.spans[i].matching.push_back(each.stack);
            state.spans[i].next = UNKNOWN;
        }
    }
    return states[id] = std::move(state);
}

grammar_automaton::state_id grammar_automaton::start() {
    stacks pending;
    for (const uint32_t position : grammar->rules[grammar->root]) {
        pending.push_back(pushed(position, 0, EMPTY));
    }
    return state_of(std::move(pending));
}

grammar_automaton::state_id grammar_automaton::after_character(state_id from, uint32_t character) {
    state_entry & state = prepared(from);
    span &        found = state.spans[span_at(state, character)];
    if (found.next == UNKNOWN) {
        found.next = state_after(found.matching);
    }
    return found.next;
}

grammar_automaton::state_id grammar_automaton::after_token_rule(state_id from, uint32_t token) {
    state_entry & state = prepared(from);
    // Every token pays for this, so the first few rules are free.
    spend(state.awaiting_token.size() / 16 * 4, 0);
    stacks matching;
    for (const stack_id stack : state.awaiting_token) {
        if (gbnf::contains(grammar->sets[grammar->symbols[frames[stack].position].value], token)) {
            matching.push_back(stack);
        }
    }
    if (matching.empty()) {
        return DEAD;
    }
    if (const auto found = state.after_tokens.find(matching); found != state.after_tokens.end()) {
        return found->second;
    }
    spend(0, 100 + matching.size() * sizeof(stack_id));
    const state_id next                 = state_after(matching);
    return state.after_tokens[matching] = next;
}

grammar_automaton::state_id grammar_automaton::either(state_id a, state_id b) {
    if (a == DEAD || b == DEAD) {
        return a == DEAD ? b : a;
    }
    stacks both = *states[a].members;
    both.insert(both.end(), states[b].members->begin(), states[b].members->end());
    return state_of(std::move(both));
}

bool grammar_automaton::allows_any(state_id from, uint32_t first_character, uint32_t last_character) {
    const state_entry & state = prepared(from);
    for (size_t i = span_at(state, first_character); i < state.spans.size() && state.spans[i].first <= last_character;
         i++) {
        if (!state.spans[i].matching.empty()) {
            return true;
        }
    }
    return false;
}

grammar_automaton::state_id grammar_automaton::copy_of(const grammar_automaton & other, state_id theirs) {
    // A frame is always newer than those below it.
    stacks            members = *other.states[theirs].members;
    std::vector<bool> is_live(other.frames.size());
    for (const stack_id member : members) {
        for (stack_id stack = member; stack != EMPTY && !is_live[stack]; stack = other.frames[stack].below) {
            is_live[stack] = true;
        }
    }
    stacks copies(other.frames.size(), EMPTY);
    for (stack_id stack = 1; stack < other.frames.size(); stack++) {
        if (const frame & top = other.frames[stack]; is_live[stack]) {
            copies[stack] = pushed(top.position, top.n_repeats, copies[top.below]);
        }
    }
    if (is_half_full()) {
        refuse_ambiguity();
    }
    for (stack_id & stack : members) {
        stack = copies[stack];
    }
    return state_of(std::move(members));
}

}  // namespace dspark
