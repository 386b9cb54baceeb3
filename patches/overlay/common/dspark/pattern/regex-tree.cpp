#include "regex-tree.h"

#include "../src/dspark/grammar/grammar-sampler.h"
#include "unicode.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <map>
#include <optional>
#include <string_view>

namespace dspark {

namespace {

class regex_reader {
  public:
    using regex  = regex_tree;
    using ranges = regex::ranges;

    regex_reader(const std::string & text, work_budget & budget) : text(text), budget(budget) {}

    regex read() {
        regex whole = choice(0);
        if (at < text.size()) {
            fail("it closes a group that is not open");
        }
        return whole;
    }

  private:
    static constexpr int MAX_NESTING = 100;

    [[noreturn]] static void fail(const std::string & cause) { throw std::invalid_argument(cause); }

    static ranges one(uint32_t character) { return { std::pair(character, character) }; }

    static bool is_one(const ranges & set) { return set.size() == 1 && set[0].first == set[0].second; }

    static ranges without(const ranges & set, ranges others) {
        const ranges outside = regex::all_but(set);
        others.insert(others.end(), outside.begin(), outside.end());
        return regex::all_but(regex::joined(others));
    }

    bool take(std::string_view wanted) {
        const bool is_there = text.compare(at, wanted.size(), wanted) == 0;
        at += is_there ? wanted.size() : 0;
        return is_there;
    }

    std::string up_to(char closer) {
        const size_t end = text.find(closer, at);
        if (end == std::string::npos) {
            fail(std::string("it lacks a ") + closer);
        }
        const size_t start = at;
        at                 = end + 1;
        return text.substr(start, end - start);
    }

    std::optional<uint32_t> number(int base = 10, size_t longest = SIZE_MAX) {
        const char * start       = text.data() + at;
        uint32_t     value       = regex::UNBOUNDED;  // stays so if it overflows
        const auto [stop, error] = std::from_chars(start, start + std::min(longest, text.size() - at), value, base);
        at += stop - start;
        return error == std::errc::invalid_argument ? std::nullopt : std::optional(value);
    }

    uint32_t hexadecimal(size_t n_digits) {
        const bool   is_braced = take("{");
        const size_t start     = at;
        const auto   value     = number(16, is_braced ? 8 : n_digits);
        if (!value || *value > regex::LAST_CHARACTER || (is_braced ? !take("}") : at != start + n_digits)) {
            fail("it has a wrong hexadecimal escape");
        }
        return *value;
    }

    uint32_t literal() {
        const utf8_parse_result parsed = common_parse_utf8_codepoint(text, at);
        if (parsed.status != utf8_parse_result::SUCCESS) {
            fail("it ends within a class or an escape");
        }
        at += parsed.bytes_consumed;
        return parsed.codepoint;
    }

    ranges unicode_class() {
        // The bits of unicode_cpt_flags, whose header shares its name with one in this folder.
        static const std::map<std::string, uint16_t> categories = {
            { "N", 0x02 },
            { "L", 0x04 },
            { "Z", 0x08 },
            { "M", 0x10 },
            { "P", 0x20 },
            { "S", 0x40 },
            { "C", 0x81 },
        };
        const std::string name     = take("{") ? up_to('}') : common_unicode_cpt_to_utf8(literal());
        const ranges      controls = {
            { 0,    0x1f },
            { 0x7f, 0x9f }
        };
        budget.spend(2000);
        if (name == "Cc") {
            return controls;
        }
        if (name == "Cf") {
            const ranges surrogate_or_private = {
                { 0xd800,  0xf8ff                },
                { 0xf0000, regex::LAST_CHARACTER }
            };
            return without(without(regex::joined(unicode_ranges(0x80)), controls), surrogate_or_private);
        }
        if (categories.count(name) == 0) {
            fail("the only Unicode classes that are supported are L, M, N, P, S, Z, C, Cc and Cf");
        }
        return regex::joined(unicode_ranges(categories.at(name)));
    }

    // After its backslash.
    ranges escape() {
        static const ranges spaces = {
            { 0x09,   0x0d   },
            { 0x20,   0x20   },
            { 0xa0,   0xa0   },
            { 0x1680, 0x1680 },
            { 0x2000, 0x200a },
            { 0x2028, 0x2029 },
            { 0x202f, 0x202f },
            { 0x205f, 0x205f },
            { 0x3000, 0x3000 },
            { 0xfeff, 0xfeff },
        };
        const uint32_t letter = literal();
        if (letter >= 0x80 || !std::isalnum(letter)) {
            return one(letter);
        }
        if (const int lower = std::tolower(letter); lower == 'd' || lower == 'w' || lower == 's' || lower == 'p') {
            const ranges set = lower == 'd' ?
                                   ranges{
                                       { '0', '9' }
            } :
                               lower == 'w' ? regex::word_characters() :
                               lower == 's' ? spaces :
                                              unicode_class();
            return std::isupper(letter) ? regex::all_but(set) : set;
        }
        if (const size_t index = std::string_view("0btnvfr").find(char(letter)); index != std::string_view::npos) {
            return one("\0\b\t\n\v\f\r"[index]);
        }
        if (letter == 'x' || letter == 'u') {
            const uint32_t value = hexadecimal(letter == 'x' ? 2 : 4);
            if (value >= 0xd800 && value < 0xdc00 && take("\\u")) {
                return one(0x10000 + ((value & 0x3ff) << 10) + (hexadecimal(4) & 0x3ff));
            }
            return one(value);
        }
        fail(letter == 'k' || std::isdigit(letter) ? "backreferences are not supported" :
                                                     std::string("the escape \\") + char(letter) + " is not supported");
    }

    ranges class_member() { return take("\\") ? escape() : one(literal()); }

    ranges character_class() {
        const bool is_negated = take("^");
        ranges     set;
        while (!take("]")) {
            if (text.compare(at, 2, "[:") == 0 && text.substr(at, 10).find(":]", 3) != std::string::npos) {
                fail("POSIX classes are not supported");
            }
            ranges member = class_member();
            if (is_one(member) && text.compare(at, 2, "-]") != 0 && take("-")) {
                const ranges last = class_member();
                if (!is_one(last)) {
                    member.emplace_back('-', '-');
                    member.insert(member.end(), last.begin(), last.end());
                } else if ((member[0].second = last[0].first) < member[0].first) {
                    fail("a range in a class runs backwards");
                }
            }
            budget.spend(member.size());
            set.insert(set.end(), member.begin(), member.end());
        }
        return is_negated ? regex::all_but(regex::joined(set)) : regex::joined(set);
    }

    regex group(int depth) {
        if (depth >= MAX_NESTING) {
            fail("its groups are nested more than 100 deep");
        }
        regex node;
        if (take("?=") || take("?!")) {
            node.kind = text[at - 1] == '=' ? regex::AHEAD : regex::NOT_AHEAD;
        } else if (take("?<=") || take("?<!")) {
            fail("lookbehind is not supported");
        } else if (take("?<") || take("?P<")) {
            up_to('>');
        } else if (!take("?:") && take("?")) {
            fail("flags and special groups are not supported");
        }
        node.children.push_back(choice(depth + 1));
        if (!take(")")) {
            fail("it ends within a group");
        }
        return node;
    }

    // A brace that starts none is an ordinary character.
    std::optional<regex> quantifier() {
        regex node = { regex::REPEAT };
        node.least = text[at] == '+';
        node.most  = text[at] == '?' ? 1 : regex::UNBOUNDED;
        if (take("*") || take("+") || take("?")) {
            return node;
        }
        const size_t start = at;
        if (take("{")) {
            const auto least = number();
            const auto most  = take(",") ? number() : least;
            if ((least || most) && take("}")) {
                node.least = least.value_or(0);
                node.most  = most.value_or(regex::UNBOUNDED);
                if (node.most < node.least) {
                    fail("a repetition's minimum is above its maximum");
                }
                return node;
            }
        }
        at = start;
        return {};
    }

    regex atom(int depth) {
        for (const auto & [spelling, kind] : std::initializer_list<std::pair<const char *, regex::node_kind>>{
                 { "^",   regex::START       },
                 { "\\A", regex::START       },
                 { "$",   regex::END         },
                 { "\\Z", regex::END         },
                 { "\\z", regex::END         },
                 { "\\b", regex::BOUNDARY    },
                 { "\\B", regex::NO_BOUNDARY },
        }) {
            if (take(spelling)) {
                return { kind };
            }
        }
        if (take("(")) {
            return group(depth);
        }
        if (quantifier()) {
            fail("a quantifier has nothing to repeat");
        }
        const ranges line_ends = {
            { '\n',   '\n'   },
            { '\r',   '\r'   },
            { 0x2028, 0x2029 }
        };
        return { regex::CHARACTERS,
                 {},
                 take(".") ? regex::all_but(line_ends) :
                 take("[") ? character_class() :
                             class_member() };
    }

    regex sequence(int depth) {
        regex node;
        while (at < text.size() && text[at] != '|' && text[at] != ')') {
            budget.spend(50);
            regex item = atom(depth);
            if (auto repeat = quantifier()) {
                take("?");  // a lazy one matches the same strings
                repeat->children.push_back(std::move(item));
                item = std::move(*repeat);
            }
            node.children.push_back(std::move(item));
        }
        return node;
    }

    regex choice(int depth) {
        regex node = { regex::CHOICE };
        do {
            budget.spend(50);
            node.children.push_back(sequence(depth));
        } while (take("|"));
        return node;
    }

    const std::string & text;
    work_budget &       budget;
    size_t              at = 0;
};

}  // namespace

regex_tree regex_tree::parse(const std::string & pattern, work_budget & budget) {
    return regex_reader(pattern, budget).read();
}

regex_tree::ranges regex_tree::joined(ranges given) {
    std::sort(given.begin(), given.end());
    ranges out;
    for (const auto & [first, last] : given) {
        if (!out.empty() && first <= out.back().second + 1) {
            out.back().second = std::max(out.back().second, last);
        } else {
            out.emplace_back(first, last);
        }
    }
    return out;
}

regex_tree::ranges regex_tree::all_but(const ranges & set) {
    ranges   out;
    uint32_t next = 0;
    for (const auto & [first, last] : set) {
        if (next < first) {
            out.emplace_back(next, first - 1);
        }
        next = last + 1;
    }
    if (next <= LAST_CHARACTER) {
        out.emplace_back(next, LAST_CHARACTER);
    }
    return out;
}

regex_tree::ranges regex_tree::word_characters() {
    return {
        { '0', '9' },
        { 'A', 'Z' },
        { '_', '_' },
        { 'a', 'z' }
    };
}

}  // namespace dspark
