#include "gbnf.h"

#include "unicode.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstring>
#include <stdexcept>
#include <string_view>
#include <unordered_map>

namespace dspark {

namespace {

using gbnf = gbnf;

constexpr size_t   MAX_SYMBOLS    = 2'000'000;
constexpr int      MAX_NESTING    = 256;
constexpr uint32_t LAST_CHARACTER = 0x10ffff;

gbnf::ranges joined(gbnf::ranges given) {
    std::sort(given.begin(), given.end());
    gbnf::ranges out;
    for (const auto & [first, last] : given) {
        if (!out.empty() && first <= uint64_t(out.back().second) + 1) {
            out.back().second = std::max(out.back().second, last);
        } else if (first <= last) {
            out.emplace_back(first, last);
        }
    }
    return out;
}

gbnf::ranges all_but(const gbnf::ranges & set, uint32_t highest) {
    gbnf::ranges out;
    uint64_t     next = 0;
    for (const auto & [first, last] : set) {
        if (next < first) {
            out.emplace_back(next, first - 1);
        }
        next = uint64_t(last) + 1;
    }
    if (next <= highest) {
        out.emplace_back(next, highest);
    }
    return out;
}

class gbnf_reader {
  public:
    gbnf_reader(const llama_vocab * vocab, const std::string & text) : vocab(vocab), text(text) {}

    gbnf read() {
        out.root = rule_named("root");
        for (skip_space(true); at < text.size(); skip_space(true)) {
            current_name        = name();
            const uint32_t rule = rule_named(current_name);
            skip_space(false);
            expect("::=");
            skip_space(true);
            alternatives(rule, 0);
            if (at < text.size() && !take("\n") && !take("\r")) {
                fail("expecting the end of the line");
            }
        }
        for (size_t rule = 0; rule < out.rules.size(); rule++) {
            if (out.rules[rule].empty()) {
                refuse(rule, "is not defined.");
            }
        }
        refuse_left_recursion();
        out.named_tokens = joined(std::move(out.named_tokens));
        return std::move(out);
    }

  private:
    using sequence = std::vector<gbnf::symbol>;

    [[noreturn]] void fail(const std::string & cause) const {
        const auto line = 1 + std::count(text.begin(), text.begin() + at, '\n');
        throw std::invalid_argument("The grammar has a mistake in line " + std::to_string(line) + ": " + cause + ".");
    }

    [[noreturn]] void refuse(size_t rule, const char * cause) const {
        throw std::invalid_argument("The grammar's rule '" + std::string(names[rule].substr(0, 200)) + "' " + cause);
    }

    char next() const { return text[at]; }

    bool take(std::string_view wanted) {
        const bool is_there = text.compare(at, wanted.size(), wanted) == 0;
        at += is_there ? wanted.size() : 0;
        return is_there;
    }

    void expect(const char * wanted) {
        if (!take(wanted)) {
            fail(std::string("expecting '") + wanted + "'");
        }
    }

    void skip_space(bool with_newlines) {
        for (;; at++) {
            if (next() == '#') {
                at = std::min(text.find_first_of("\r\n", at), text.size());
            }
            if (next() != ' ' && next() != '\t' && !(with_newlines && (next() == '\r' || next() == '\n'))) {
                return;
            }
        }
    }

    bool is_at_name() const { return next() > 0 && (std::isalnum(next()) || next() == '-'); }

    std::string_view name() {
        const size_t start = at;
        while (is_at_name()) {
            at++;
        }
        if (at == start) {
            fail("expecting a name");
        }
        return std::string_view(text).substr(start, at - start);
    }

    // In hexadecimal if the number of digits is given.
    uint32_t number(size_t n_digits = 0) {
        const char * start = text.data() + at;
        const size_t room  = text.size() - at;
        uint32_t     value = 0;
        const auto [stop, error] =
            std::from_chars(start, start + (n_digits ? std::min(n_digits, room) : room), value, n_digits ? 16 : 10);
        if (error != std::errc() || (n_digits && stop != start + n_digits)) {
            fail(n_digits ? "expecting " + std::to_string(n_digits) + " hexadecimal digits" : "expecting a number");
        }
        at += stop - start;
        return value;
    }

    uint32_t character() {
        if (at == text.size()) {
            fail("it ends within a string or a class");
        }
        if (!take("\\")) {
            try {
                return unicode_cpt_from_utf8(text, at);
            } catch (const std::invalid_argument &) {
                fail("expecting UTF-8");
            }
        }
        const char letter = next();
        if (letter == 0 || !std::strchr("xuUtrn\\\"[]-", letter)) {
            fail("unknown escape");
        }
        at++;
        if (letter == 'x' || letter == 'u' || letter == 'U') {
            return std::min(number(letter == 'x' ? 2 : letter == 'u' ? 4 : 8), LAST_CHARACTER);
        }
        return letter == 't' ? '\t' : letter == 'r' ? '\r' : letter == 'n' ? '\n' : letter;
    }

    void count_symbol() {
        if (++n_symbols > MAX_SYMBOLS) {
            throw std::invalid_argument(
                "The grammar has more than 2 million symbols. Make it, or its schema, smaller.");
        }
    }

    uint32_t new_rule(std::string_view rule_name) {
        count_symbol();
        out.rules.emplace_back();
        names.push_back(rule_name);
        return out.rules.size() - 1;
    }

    uint32_t rule_named(std::string_view rule_name) {
        const auto found = ids.find(rule_name);
        return found != ids.end() ? found->second : ids.emplace(rule_name, new_rule(rule_name)).first->second;
    }

    uint32_t stored(const sequence & symbols) {
        const uint32_t start = out.symbols.size();
        out.symbols.insert(out.symbols.end(), symbols.begin(), symbols.end());
        out.symbols.push_back({ gbnf::END, 0 });
        return start;
    }

    gbnf::symbol set_of(gbnf::symbol_kind kind, gbnf::ranges set) {
        out.sets.push_back(std::move(set));
        return { kind, uint32_t(out.sets.size() - 1) };
    }

    gbnf::symbol character_class() {
        const bool   is_negated = take("^");
        gbnf::ranges set;
        while (!take("]")) {
            count_symbol();
            const uint32_t first = character();
            set.emplace_back(first, text.compare(at, 2, "-]") != 0 && take("-") ? character() : first);
        }
        set = joined(std::move(set));
        return set_of(gbnf::CHARACTERS, is_negated ? all_but(set, LAST_CHARACTER) : set);
    }

    gbnf::symbol tokens() {
        const bool   is_negated = take("!");
        const size_t start      = at;
        gbnf::ranges set;
        expect("<");
        if (take("[")) {
            do {
                count_symbol();
                const uint32_t first = number(), last = take("-") ? number() : first;
                if (last < first) {
                    fail("a range of tokens runs backwards");
                }
                set.emplace_back(first, last);
            } while (take(","));
            expect("]>");
        } else {
            at = std::min({ text.find('>', at), text.size(), at + 256 });
            expect(">");
            llama_token token;
            if (llama_tokenize(vocab, text.data() + start, at - start, &token, 1, false, true) != 1) {
                fail("the text between < and > is not one token");
            }
            set.emplace_back(token, token);
        }
        out.named_tokens.insert(out.named_tokens.end(), set.begin(), set.end());
        set = joined(std::move(set));
        return set_of(gbnf::TOKENS, is_negated ? all_but(set, UINT32_MAX) : set);
    }

    // False if none comes next.
    bool item(sequence & symbols, int depth) {
        if (take("\"")) {
            while (!take("\"")) {
                count_symbol();
                symbols.push_back({ gbnf::CHARACTER, character() });
            }
        } else if (take("[")) {
            symbols.push_back(character_class());
        } else if (take(".")) {
            symbols.push_back(set_of(gbnf::CHARACTERS, all_but({}, LAST_CHARACTER)));
        } else if (next() == '<' || next() == '!') {
            symbols.push_back(tokens());
        } else if (is_at_name()) {
            symbols.push_back({ gbnf::RULE, rule_named(name()) });
        } else if (take("(")) {
            if (depth >= MAX_NESTING) {
                fail("groups are nested more than 256 deep");
            }
            symbols.push_back({ gbnf::RULE, new_rule(current_name) });
            skip_space(true);
            alternatives(symbols.back().value, depth + 1);
            expect(")");
        } else {
            return false;
        }
        count_symbol();
        return true;
    }

    bool quantifier(gbnf::repeat & repeat, bool is_nested) {
        repeat = { 0, next() == '+', next() == '?' ? 1 : gbnf::UNBOUNDED };
        if (!take("{")) {
            return take("*") || take("+") || take("?");
        }
        skip_space(is_nested);
        repeat.least = repeat.most = number();
        skip_space(is_nested);
        if (take(",")) {
            skip_space(is_nested);
            repeat.most = next() == '}' ? gbnf::UNBOUNDED : number();
            skip_space(is_nested);
        }
        expect("}");
        if (repeat.most < repeat.least) {
            fail("a repetition's minimum is above its maximum");
        }
        return true;
    }

    sequence alternative(int depth) {
        sequence symbols;
        for (size_t start = 0; item(symbols, depth); start = symbols.size()) {
            gbnf::repeat repeat;
            for (skip_space(depth > 0); quantifier(repeat, depth > 0); skip_space(depth > 0)) {
                repeat.rule            = new_rule(current_name);
                out.rules[repeat.rule] = { stored(sequence(symbols.begin() + start, symbols.end())) };
                symbols.resize(start);
                symbols.push_back({ gbnf::REPEAT, uint32_t(out.repeats.size()) });
                out.repeats.push_back(repeat);
            }
        }
        return symbols;
    }

    void alternatives(uint32_t rule, int depth) {
        std::vector<uint32_t> starts = { stored(alternative(depth)) };
        while (take("|")) {
            count_symbol();
            skip_space(true);
            starts.push_back(stored(alternative(depth)));
        }
        out.rules[rule] = std::move(starts);
    }

    // Walks into each rule that can come before any character, without recursion.
    void refuse_left_recursion() const {
        enum status { UNSEEN, OPEN, MAY_BE_EMPTY, NEVER_EMPTY };

        struct visit {
            uint32_t rule, alternative = 0, offset = 0;
            bool     may_be_empty = false;
        };

        std::vector<status> statuses(out.rules.size(), UNSEEN);
        std::vector<visit>  path;
        const auto          open = [&](uint32_t rule) {
            if (statuses[rule] == OPEN) {
                refuse(rule, "begins with itself. Write it as a repetition.");
            }
            if (statuses[rule] == UNSEEN) {
                statuses[rule] = OPEN;
                path.push_back({ rule });
            }
            return statuses[rule] == OPEN;
        };
        for (uint32_t first = 0; first < out.rules.size(); first++) {
            for (open(first); !path.empty();) {
                visit & top = path.back();
                if (top.alternative == out.rules[top.rule].size()) {
                    statuses[top.rule] = top.may_be_empty ? MAY_BE_EMPTY : NEVER_EMPTY;
                    path.pop_back();
                    continue;
                }
                const auto [kind, value] = out.symbols[out.rules[top.rule][top.alternative] + top.offset];
                if (kind == gbnf::RULE || kind == gbnf::REPEAT) {
                    const uint32_t inner = kind == gbnf::RULE ? value : out.repeats[value].rule;
                    if (open(inner)) {
                        continue;
                    }
                    if (statuses[inner] == MAY_BE_EMPTY || (kind == gbnf::REPEAT && out.repeats[value].least == 0)) {
                        top.offset++;
                        continue;
                    }
                }
                top = { top.rule, top.alternative + 1, 0, top.may_be_empty || kind == gbnf::END };
            }
        }
    }

    const llama_vocab * vocab;
    const std::string & text;
    size_t              at        = 0;
    size_t              n_symbols = 0;
    gbnf                out;

    std::unordered_map<std::string_view, uint32_t> ids;
    std::vector<std::string_view>                  names;  // a group has the name of the rule that holds it
    std::string_view                               current_name;
};

}  // namespace

gbnf gbnf::parse(const llama_vocab * vocab, const std::string & text) {
    return gbnf_reader(vocab, text).read();
}

bool gbnf::contains(const ranges & set, uint32_t value) {
    const auto after = std::upper_bound(set.begin(), set.end(), std::make_pair(value, UINT32_MAX));
    return after != set.begin() && value <= std::prev(after)->second;
}

}  // namespace dspark
