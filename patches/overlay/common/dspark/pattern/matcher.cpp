#include "matcher.h"

#include <algorithm>
#include <set>

namespace dspark {

pattern_matcher::pattern_matcher(const std::vector<regex_tree> & patterns, work_budget & budget) : budget(budget) {
    add({ regex_tree::SEQUENCE, 0, {} });
    state_of({});
    state_at(DONE);

    thread all = { DONE, {} };
    for (const regex_tree & pattern : patterns) {
        const uint32_t skip  = add({ regex_tree::CHARACTERS, set_id(regex_tree::all_but({})), {} });
        const uint32_t first = add({
            regex_tree::CHOICE, 0, { skip, compile(pattern, DONE) }
        });
        nodes[skip].next     = { first };
        all.second.emplace_back(state_at(first), true);
    }
    start = state_of({ all });
    find_letters();
}

uint32_t pattern_matcher::add(node added) {
    nodes.push_back(std::move(added));
    return nodes.size() - 1;
}

uint32_t pattern_matcher::set_id(const regex_tree::ranges & set) {
    budget.spend(set.size() / 8);
    return set_ids.try_emplace(set, set_ids.size()).first->second;
}

// Returns the node that matches the pattern and then goes to `next`.
uint32_t pattern_matcher::compile(const regex_tree & pattern, uint32_t next) {
    budget.spend(10);
    switch (pattern.kind) {
        case regex_tree::CHARACTERS:
            return add({ pattern.kind, set_id(pattern.characters), { next } });
        case regex_tree::SEQUENCE:
            for (auto child = pattern.children.rbegin(); child != pattern.children.rend(); ++child) {
                next = compile(*child, next);
            }
            return next;
        case regex_tree::CHOICE:
            {
                std::vector<uint32_t> firsts;
                for (const regex_tree & child : pattern.children) {
                    firsts.push_back(compile(child, next));
                }
                return firsts.size() == 1 ? firsts[0] : add({ pattern.kind, 0, firsts });
            }
        case regex_tree::REPEAT:
            {
                uint32_t first = next;
                if (pattern.most == regex_tree::UNBOUNDED) {
                    first               = add({ regex_tree::CHOICE, 0, { next } });
                    const uint32_t body = compile(pattern.children[0], first);
                    nodes[first].next.push_back(body);
                } else {
                    for (uint32_t i = pattern.least; i < pattern.most; i++) {
                        first = add({
                            regex_tree::CHOICE, 0, { next, compile(pattern.children[0], first) }
                        });
                    }
                }
                for (uint32_t i = 0; i < pattern.least; i++) {
                    first = compile(pattern.children[0], first);
                }
                return first;
            }
        case regex_tree::AHEAD:
        case regex_tree::NOT_AHEAD:
            return add({ pattern.kind, compile(pattern.children[0], DONE), { next } });
        default:
            has_boundaries |= pattern.kind == regex_tree::BOUNDARY || pattern.kind == regex_tree::NO_BOUNDARY;
            return add({ pattern.kind, 0, { next } });
    }
}

void pattern_matcher::find_letters() {
    if (has_boundaries) {
        set_id(regex_tree::word_characters());
    }
    std::map<uint32_t, std::vector<uint32_t>> changes = {
        { 0, {} }
    };  // the sets that start or stop at a character
    for (const auto & [set, id] : set_ids) {
        budget.spend(set.size() * 4);
        for (const auto & [first, last] : set) {
            changes[first].push_back(id);
            changes[last + 1].push_back(id);
        }
    }
    changes[regex_tree::LAST_CHARACTER + 1];

    std::map<std::set<uint32_t>, uint32_t> ids;
    std::set<uint32_t>                     holding;
    for (auto change = changes.begin(); std::next(change) != changes.end(); ++change) {
        for (const uint32_t id : change->second) {
            if (!holding.insert(id).second) {
                holding.erase(id);
            }
        }
        budget.spend(holding.size() * 4);
        const auto [found, is_new] = ids.try_emplace(holding, letters.size());
        if (is_new) {
            letters.emplace_back();
            sets_of_letters.emplace_back(holding.begin(), holding.end());
        }
        letters[found->second].emplace_back(change->first, std::next(change)->first - 1);
        letters_from[change->first] = found->second;
    }
}

uint32_t pattern_matcher::letter_of(uint32_t character) const {
    return std::prev(letters_from.upper_bound(character))->second;
}

pattern_matcher::neighbour pattern_matcher::kind_of(uint32_t letter) const {
    if (letter == END_OF_TEXT) {
        return EDGE;
    }
    const uint32_t c       = letters[letter][0].first;
    const bool     is_word = c == '_' || (c >= '0' && c <= '9') || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z');
    return has_boundaries && is_word ? WORD : OTHER;
}

pattern_matcher::state_id pattern_matcher::state_of(std::vector<thread> threads) {
    std::sort(threads.begin(), threads.end());
    threads.erase(std::unique(threads.begin(), threads.end()), threads.end());
    if (!threads.empty() && threads[0] == thread(DONE, {})) {
        threads.resize(1);
    }
    const auto [found, is_new] = state_ids.try_emplace(threads, states.size());
    if (is_new) {
        budget.spend(10 + 4 * threads.size());
        states.push_back(&found->first);
    }
    return found->second;
}

// Moves them past a letter, and drops those that are fulfilled. False if one is broken.
bool pattern_matcher::carry(std::vector<lookahead> & lookaheads, neighbour before, uint32_t letter) {
    std::set<lookahead> open;
    for (const auto & [state, must_match] : lookaheads) {
        const state_id next = after(state, before, letter);
        if (next == (must_match ? FAILED : MATCHED)) {
            return false;
        }
        if (next != FAILED && next != MATCHED) {
            open.emplace(next, must_match);
        }
    }
    lookaheads.assign(open.begin(), open.end());
    return true;
}

pattern_matcher::state_id pattern_matcher::after(state_id state, neighbour before, uint32_t letter) {
    budget.spend(1);
    if (state == FAILED || state == MATCHED) {
        return state;
    }
    if (const auto known = steps.find({ state, before, letter }); known != steps.end()) {
        return known->second;
    }
    budget.spend(3);
    const bool is_boundary = (before == WORD) != (kind_of(letter) == WORD);

    std::vector<thread> pending = *states[state], moved;
    std::set<thread>    seen;
    while (!pending.empty()) {
        thread current = std::move(pending.back());
        pending.pop_back();
        auto & [at, lookaheads] = current;
        budget.spend(1 + lookaheads.size());

        const node & here = nodes[at];
        if (at == DONE || here.kind == regex_tree::CHARACTERS) {
            const bool fits =
                at == DONE || (letter != END_OF_TEXT && std::binary_search(sets_of_letters[letter].begin(),
                                                                           sets_of_letters[letter].end(), here.value));
            if (fits && carry(lookaheads, before, letter)) {
                moved.emplace_back(at == DONE ? DONE : here.next[0], std::move(lookaheads));
            }
            continue;
        }
        const bool is_barred = (here.kind == regex_tree::START && before != EDGE) ||
                               (here.kind == regex_tree::END && letter != END_OF_TEXT) ||
                               (here.kind == regex_tree::BOUNDARY && !is_boundary) ||
                               (here.kind == regex_tree::NO_BOUNDARY && is_boundary);
        if (is_barred || !seen.insert(current).second) {
            continue;
        }
        if (here.kind == regex_tree::AHEAD || here.kind == regex_tree::NOT_AHEAD) {
            const lookahead added = { state_at(here.value), here.kind == regex_tree::AHEAD };
            const auto      place = std::lower_bound(lookaheads.begin(), lookaheads.end(), added);
            if (place == lookaheads.end() || *place != added) {
                lookaheads.insert(place, added);
            }
        }
        budget.spend(here.next.size() * lookaheads.size());
        for (const uint32_t next : here.next) {
            pending.emplace_back(next, lookaheads);
        }
    }
    return steps[{ state, before, letter }] = state_of(std::move(moved));
}

}  // namespace dspark
