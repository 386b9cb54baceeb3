#include "pattern.h"

#include "common.h"
#include "unicode.h"

#include <algorithm>
#include <cctype>

namespace dspark {

namespace {

using char_ranges = regex_tree::ranges;

bool has_assertion(const regex_tree & pattern) {
    return pattern.kind >= regex_tree::START ||
           std::any_of(pattern.children.begin(), pattern.children.end(), has_assertion);
}

bool is_one_character(const regex_tree & pattern) {
    return pattern.kind == regex_tree::CHARACTERS ||
           (pattern.kind != regex_tree::REPEAT && pattern.children.size() == 1 &&
            is_one_character(pattern.children[0]));
}

// The characters as alternatives of a rule.
std::string spelling(const char_ranges & set, string_quoting quoting) {
    std::vector<std::string> alternatives;
    std::string              plain;
    for (auto [first, last] : set) {
        for (; quoting.quote && first < 0x20 && first <= last; first++) {
            const size_t index = std::string_view("\b\t\n\f\r").find(char(first));
            alternatives.push_back(index == std::string_view::npos ? string_format(R"("\\u%04x")", first) :
                                                                     string_format(R"("\\%c")", "btnfr"[index]));
            if (quoting.is_python) {
                alternatives.push_back(string_format(R"("\\x%02x")", first));
            }
        }
        const auto add_up_to = [&plain](uint32_t from, uint32_t to) {
            plain += from > to ? "" : string_format(R"(\U%08x-\U%08x)", from, to);
        };
        for (const uint32_t escaped : { quoting.quote, '\\' }) {
            if (quoting.quote && first <= escaped && escaped <= last) {
                alternatives.push_back(string_format(R"("\\\x%02x")", escaped));
                add_up_to(first, escaped - 1);
                first = escaped + 1;
            }
        }
        add_up_to(first, last);
    }
    if (!plain.empty()) {
        alternatives.push_back("[" + plain + "]");
    }
    return string_join(alternatives, " | ");
}

// Every state that a string of an allowed length can reach. The first is the start.
class pattern_graph {
  public:
    pattern_graph(const std::vector<regex_tree> & patterns, const text_rules & string, work_budget & budget) :
        matcher(patterns, budget),
        budget(budget) {
        std::map<place, size_t> ids;
        const auto              id_of = [&](const place & where) {
            const auto [found, is_new] = ids.try_emplace(where, vertices.size());
            if (is_new) {
                budget.spend(60);
                vertices.push_back({ where });
            }
            return found->second;
        };
        id_of({ matcher.start, pattern_matcher::EDGE, 0 });
        for (size_t id = 0; id < vertices.size(); id++) {
            const auto [state, before, length] = vertices[id].where;
            const int counted    = string.max_length < 0 ? std::min(length + 1, string.min_length) : length + 1;
            vertices[id].can_end = length >= string.min_length && matcher.can_end(state, before);
            for (uint32_t letter = 0; letter < matcher.letters.size() && length != string.max_length; letter++) {
                if (const auto next = matcher.after(state, before, letter); next != pattern_matcher::FAILED) {
                    const size_t target = id_of({ next, matcher.kind_of(letter), counted });
                    vertices[id].letters_to[target].push_back(letter);
                }
            }
        }
        find_live_vertices();
    }

    bool is_empty() const { return !vertices[0].is_live; }

    // The first rule's name is the prefix.
    std::string grammar(const std::string & prefix, string_quoting quoting) {
        const std::string quote = quoting.quote ? string_format(R"("\x%02x" )", quoting.quote) : "";

        std::map<std::vector<uint32_t>, size_t> sets;
        std::string                             text = prefix + " ::= " + quote + prefix + "0";
        for (size_t id = 0; id < vertices.size(); id++) {
            if (!vertices[id].is_live) {
                continue;
            }
            std::vector<std::string> alternatives(vertices[id].can_end, quote);
            for (const auto & [target, letters] : vertices[id].letters_to) {
                if (vertices[target].is_live) {
                    const size_t set = sets.try_emplace(letters, sets.size()).first->second;
                    alternatives.push_back(prefix + "c" + std::to_string(set) + " " + prefix + std::to_string(target));
                }
            }
            // An empty body would take in the next line.
            text += "\n" + prefix + std::to_string(id) + " ::= \"\" " + string_join(alternatives, " | ");
        }
        for (const auto & [letters, set] : sets) {
            char_ranges characters;
            for (const uint32_t letter : letters) {
                budget.spend(matcher.letters[letter].size() * 4);
                characters.insert(characters.end(), matcher.letters[letter].begin(), matcher.letters[letter].end());
            }
            text +=
                "\n" + prefix + "c" + std::to_string(set) + " ::= " + spelling(regex_tree::joined(characters), quoting);
        }
        return text + "\n";
    }

  private:
    using place = std::tuple<pattern_matcher::state_id, pattern_matcher::neighbour, int>;  // and the length so far

    struct vertex {
        place                                   where;
        std::map<size_t, std::vector<uint32_t>> letters_to = {};
        bool                                    can_end = false, is_live = false;
    };

    // From any other, the model could never finish the string.
    void find_live_vertices() {
        std::vector<std::vector<size_t>> sources(vertices.size());
        std::vector<size_t>              pending;
        for (size_t id = 0; id < vertices.size(); id++) {
            budget.spend(10 * vertices[id].letters_to.size());
            for (const auto & step : vertices[id].letters_to) {
                sources[step.first].push_back(id);
            }
            if (vertices[id].can_end) {
                pending.push_back(id);
            }
        }
        while (!pending.empty()) {
            const size_t id = pending.back();
            pending.pop_back();
            if (!vertices[id].is_live) {
                vertices[id].is_live = true;
                pending.insert(pending.end(), sources[id].begin(), sources[id].end());
            }
        }
    }

    pattern_matcher     matcher;
    work_budget &       budget;
    std::vector<vertex> vertices;
};

[[noreturn]] void refuse_pattern(const std::string & pattern, const char * cause) {
    size_t length = std::min<size_t>(pattern.size(), 200);
    while ((pattern[length] & 0xc0) == 0x80) {
        length--;
    }
    throw std::invalid_argument("The pattern " + pattern.substr(0, length) + (length < pattern.size() ? "..." : "") +
                                " cannot be obeyed: " + cause + ". Simplify it or its lengths, or leave it out.");
}

}  // namespace

std::string pattern_rules::rule(const text_rules & string, string_quoting quoting, std::string & rules) try {
    const auto key = std::tuple(string.pattern, string.conditions, string.min_length, string.max_length, quoting.quote,
                                quoting.is_python);
    if (const auto known = names.find(key); known != names.end()) {
        return known->second;
    }
    const regex_tree given = regex_tree::parse(string.pattern, budget);

    // Whoever writes \d{4} means four digits, and a model that may put anything around them does. \S or @ means more.
    std::vector<regex_tree> readings = { given };
    if (!string.pattern.empty() && !has_assertion(given) && !is_one_character(given)) {
        readings.insert(readings.begin(),
                        {
                            regex_tree::SEQUENCE, { { regex_tree::START }, given, { regex_tree::END } }
        });
    }
    for (const regex_tree & reading : readings) {
        std::vector<regex_tree> patterns = { reading };
        for (const std::string & condition : string.conditions) {
            patterns.push_back(regex_tree::parse(condition, budget));
        }
        if (pattern_graph graph(patterns, string, budget); !graph.is_empty()) {
            // A prefix that no rule of llama.cpp's has by chance.
            const std::string name = "---" + std::to_string(names.size()) + "-";
            rules += graph.grammar(name, quoting);
            return names[key] = name;
        }
    }
    throw std::invalid_argument("no string of an allowed length matches it");
} catch (const std::invalid_argument & cause) {
    refuse_pattern(string.pattern.empty() ? string_join(string.conditions, " with ") : string.pattern, cause.what());
}

bool pattern_search::finds(const std::string & pattern, const std::string & text) {
    budget.spend(pattern.size() / 8);
    auto known = matchers.find(pattern);
    if (known == matchers.end()) {
        known = matchers.try_emplace(pattern, std::vector{ regex_tree::parse(pattern, budget) }, budget).first;
    }
    pattern_matcher & matcher = known->second;

    auto state  = matcher.start;
    auto before = pattern_matcher::EDGE;
    for (size_t at = 0; at < text.size();) {
        const utf8_parse_result parsed = common_parse_utf8_codepoint(text, at);
        const uint32_t          letter = matcher.letter_of(parsed.codepoint);
        at += std::max<size_t>(parsed.bytes_consumed, 1);
        state  = matcher.after(state, before, letter);
        before = matcher.kind_of(letter);
    }
    return matcher.can_end(state, before);
}

std::string regex_escaped(const std::string & text) {
    std::string out;
    for (const char c : text) {
        out += uint8_t(c) < 0x80 && !std::isalnum(c) ? string_format(R"(\x%02x)", c) : std::string(1, c);
    }
    return out;
}

}  // namespace dspark
