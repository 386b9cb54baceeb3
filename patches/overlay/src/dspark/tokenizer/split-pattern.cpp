// Splits text by a pre-tokenizer's pattern as std::regex would, without recursing for each character.
#include "dspark/hooks.h"

#include <algorithm>
#include <bitset>
#include <cstdint>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string_view>
#include <type_traits>

namespace dspark {

namespace {

template <typename Char> uint32_t code_of(Char character) {
    return static_cast<std::make_unsigned_t<Char>>(character);
}

class character_set {
  public:
    void add(uint32_t first, uint32_t last) {
        for (; first <= last && first < narrow.size(); first++) {
            narrow.set(first);
        }
        if (first <= last) {
            wide.emplace_back(first, last);
        }
    }

    bool has(uint32_t code) const {
        const auto holds = [code](const auto & range) {
            return range.first <= code && code <= range.second;
        };
        return is_negated != (code < narrow.size() ? narrow[code] : std::any_of(wide.begin(), wide.end(), holds));
    }

    bool is_negated = false;

  private:
    std::bitset<256>                           narrow;
    std::vector<std::pair<uint32_t, uint32_t>> wide;
};

// Distances are relative, so that a list of steps can be copied to any place.
struct pattern_step {
    enum kind_type {
        CHARACTER,  // of the set with this index
        FORK,       // goes on, and jumps if that fails; the index counts the forks
        JUMP,
        AHEAD,      // jumps if the steps that follow match
        NOT_AHEAD,
        END_OF_TEXT,
        MATCH,
    };

    kind_type kind;
    int32_t   distance = 1;
    uint32_t  index    = 0;
};

class pattern_program {
  public:
    using step_list = std::vector<pattern_step>;

    explicit pattern_program(std::u32string text) : text(std::move(text)) {
        steps = choice().steps;
        require(at == this->text.size());
        steps.push_back({ pattern_step::MATCH });
        for (pattern_step & step : steps) {
            if (step.kind == pattern_step::FORK) {
                step.index = n_forks++;
            }
        }
    }

    step_list                  steps;
    std::vector<character_set> sets;
    uint32_t                   n_forks = 0;

  private:
    static constexpr uint32_t UNBOUNDED = UINT32_MAX;

    struct part {
        step_list steps;
        bool      may_be_empty = true;

        int32_t size() const { return steps.size(); }

        void append(const part & other) { steps.insert(steps.end(), other.steps.begin(), other.steps.end()); }
    };

    void require(bool is_known) const {
        if (!is_known) {
            throw std::runtime_error("the pre-tokenizer's pattern has unsupported syntax at " + std::to_string(at));
        }
    }

    bool is_next(std::u32string_view wanted) const { return text.compare(at, wanted.size(), wanted) == 0; }

    bool take(std::u32string_view wanted) {
        const bool is_there = is_next(wanted);
        at += is_there ? wanted.size() : 0;
        return is_there;
    }

    uint32_t count() {
        const size_t start = at;
        uint32_t     value = 0;
        for (; text[at] >= '0' && text[at] <= '9'; at++) {
            value = value * 10 + (text[at] - '0');
        }
        return at > start ? value : UNBOUNDED;
    }

    uint32_t literal() {
        const bool is_escaped = take(U"\\");
        require(at < text.size());
        const char32_t code = text[at++];
        if (const size_t index = std::u32string_view(U"tnvfr").find(code); is_escaped && index != text.npos) {
            return '\t' + index;
        }
        const bool is_letter = (code | 0x20) >= 'a' && (code | 0x20) <= 'z';
        require(!is_escaped || !(is_letter || (code >= '0' && code <= '9')));
        return code;
    }

    // The caller has turned other white space into a vertical tab.
    void add_member(character_set & set, bool is_in_class) {
        if (take(U"\\s")) {
            set.add('\t', '\r');
            set.add(' ', ' ');
        } else if (take(U"\\S")) {
            set.add(0, '\t' - 1);
            set.add('\r' + 1, ' ' - 1);
            set.add(' ' + 1, UINT32_MAX);
        } else if (take(U"\\d")) {
            set.add('0', '9');
        } else {
            const uint32_t first = literal();
            set.add(first, is_in_class && !is_next(U"-]") && take(U"-") ? literal() : first);
        }
    }

    part characters() {
        character_set set;
        if (take(U"[")) {
            set.is_negated = take(U"^");
            while (!take(U"]")) {
                add_member(set, true);
            }
        } else {
            require(std::u32string_view(U".^*+?{").find(text[at]) == text.npos);
            add_member(set, false);
        }
        sets.push_back(set);
        return { { { pattern_step::CHARACTER, 1, static_cast<uint32_t>(sets.size() - 1) } }, false };
    }

    part group() {
        part inner = choice();
        require(take(U")"));
        return inner;
    }

    part atom() {
        if (take(U"(?=") || take(U"(?!")) {
            const auto kind  = text[at - 1] == '=' ? pattern_step::AHEAD : pattern_step::NOT_AHEAD;
            const part inner = group();
            part       test  = { { { kind, inner.size() + 2 } } };
            test.append(inner);
            test.steps.push_back({ pattern_step::MATCH });
            return test;
        }
        if (take(U"$")) {
            return { { { pattern_step::END_OF_TEXT } } };
        }
        return take(U"(?:") || take(U"(") ? group() : characters();
    }

    part repeated(const part & once, uint32_t least, uint32_t most) const {
        require(!once.may_be_empty && least <= most && least != UNBOUNDED);
        part all = { {}, least == 0 };
        for (uint32_t i = 0; i < least; i++) {
            all.append(once);
        }
        if (most == UNBOUNDED) {
            all.steps.push_back({ pattern_step::FORK, once.size() + 2 });
            all.append(once);
            all.steps.push_back({ pattern_step::JUMP, -once.size() - 1 });
            return all;
        }
        for (int32_t n_left = most - least; n_left > 0; n_left--) {
            all.steps.push_back({ pattern_step::FORK, n_left * (once.size() + 1) });
            all.append(once);
        }
        return all;
    }

    part quantified() {
        part once = atom();
        if (take(U"{")) {
            const uint32_t least = count();
            const uint32_t most  = take(U",") ? count() : least;
            require(take(U"}"));
            return repeated(once, least, most);
        }
        return take(U"?") ? repeated(once, 0, 1) :
               take(U"*") ? repeated(once, 0, UNBOUNDED) :
               take(U"+") ? repeated(once, 1, UNBOUNDED) :
                            once;
    }

    part choice() {
        part first;
        while (at < text.size() && !is_next(U"|") && !is_next(U")")) {
            const part item = quantified();
            first.append(item);
            first.may_be_empty &= item.may_be_empty;
        }
        if (!take(U"|")) {
            return first;
        }
        const part others = choice();
        part       either = { { { pattern_step::FORK, first.size() + 2 } }, first.may_be_empty || others.may_be_empty };
        either.append(first);
        either.steps.push_back({ pattern_step::JUMP, others.size() + 1 });
        either.append(others);
        return either;
    }

    std::u32string text;
    size_t         at = 0;
};

// Backtracks, and remembers what became of each fork at each place, so that it tries none twice.
template <typename Char> class pattern_matcher {
  public:
    explicit pattern_matcher(const pattern_program & program) : program(program) {}

    void split(std::basic_string_view<Char> piece, std::vector<size_t> & lengths) {
        text = piece;
        is_tried.assign((text.size() + 1) * program.n_forks, false);
        has_failed.assign(is_tried.size(), false);

        uint32_t   last_cut = 0;
        const auto cut      = [&](uint32_t at) {
            if (at > last_cut) {
                lengths.push_back(at - last_cut);
                last_cut = at;
            }
        };
        for (uint32_t at = 0; at < text.size(); at = std::max(at + 1, last_cut)) {
            if (const uint32_t end = match(0, at, false); end != NO_MATCH) {
                cut(at);
                cut(end);
            }
        }
        cut(text.size());
    }

  private:
    static constexpr uint32_t NO_MATCH = UINT32_MAX;

    struct open_fork {
        uint32_t step       : 31;
        uint32_t has_jumped : 1;
        uint32_t at;
    };

    size_t key_of(uint32_t step, uint32_t at) const { return size_t(at) * program.n_forks + program.steps[step].index; }

    // A lookahead needs no end, so it can stop at a fork that has led to a match before.
    uint32_t match(uint32_t next, uint32_t at, bool is_lookahead) {
        const size_t n_outer = forks.size();
        while (true) {
            const pattern_step & step  = program.steps[next];
            bool                 holds = true;
            bool                 ends  = step.kind == pattern_step::MATCH;
            if (step.kind == pattern_step::CHARACTER) {
                holds = at < text.size() && program.sets[step.index].has(code_of(text[at++]));
            } else if (step.kind == pattern_step::FORK) {
                const size_t key = key_of(next, at);
                holds            = !has_failed[key];
                ends             = holds && is_lookahead && is_tried[key];
                is_tried[key]    = true;
                if (holds) {
                    forks.push_back({ next, false, at });
                }
            } else if (step.kind == pattern_step::AHEAD || step.kind == pattern_step::NOT_AHEAD) {
                holds = (match(next + 1, at, true) != NO_MATCH) == (step.kind == pattern_step::AHEAD);
            } else if (step.kind == pattern_step::END_OF_TEXT) {
                holds = at == text.size();
            }
            if (ends) {
                forks.resize(n_outer);
                return at;
            }
            if (holds) {
                next += step.kind == pattern_step::FORK ? 1 : step.distance;
                continue;
            }
            for (; forks.size() > n_outer && forks.back().has_jumped; forks.pop_back()) {
                has_failed[key_of(forks.back().step, forks.back().at)] = true;
            }
            if (forks.size() == n_outer) {
                return NO_MATCH;
            }
            open_fork & latest = forks.back();
            latest.has_jumped  = true;
            next               = latest.step + program.steps[latest.step].distance;
            at                 = latest.at;
        }
    }

    const pattern_program &      program;
    std::basic_string_view<Char> text;
    std::vector<open_fork>       forks;
    std::vector<bool>            is_tried, has_failed;
};

// A text with many special tokens asks for the same few patterns between each two of them.
template <typename Char> const pattern_program & program_of(const std::basic_string<Char> & pattern) {
    static std::mutex                                         mutex;
    static std::map<std::basic_string<Char>, pattern_program> programs;

    const std::lock_guard<std::mutex> lock(mutex);
    if (const auto found = programs.find(pattern); found != programs.end()) {
        return found->second;
    }
    std::u32string codes(pattern.size(), 0);
    std::transform(pattern.begin(), pattern.end(), codes.begin(), code_of<Char>);
    return programs.try_emplace(pattern, std::move(codes)).first->second;
}

}  // namespace

template <typename Char>
static std::vector<size_t> split_pieces(const std::basic_string<Char> & text,
                                        const std::basic_string<Char> & pattern,
                                        const std::vector<size_t> &     lengths) {
    pattern_matcher<Char> matcher(program_of(pattern));
    std::vector<size_t>   finer;
    const Char *          start = text.data();
    for (const size_t length : lengths) {
        matcher.split({ start, length }, finer);
        start += length;
    }
    return finer;
}

std::vector<size_t> hooks::split_by_pattern(const std::string &         text,
                                            const std::string &         pattern,
                                            const std::vector<size_t> & lengths) {
    return split_pieces(text, pattern, lengths);
}

std::vector<size_t> hooks::split_by_pattern(const std::wstring &        text,
                                            const std::wstring &        pattern,
                                            const std::vector<size_t> & lengths) {
    return split_pieces(text, pattern, lengths);
}

}  // namespace dspark
