#include "layout.h"

#include <algorithm>

namespace dspark {

namespace {

constexpr size_t NOWHERE = std::string_view::npos;

std::string space_after(std::string_view text, size_t at) {
    return std::string(text.substr(at + 1, text.find_first_not_of(WHITE_SPACE, at + 1) - at - 1));
}

std::string space_after_key(std::string_view text) {
    const size_t key_end = text.rfind("\":");
    return key_end == NOWHERE ? " " : space_after(text, key_end + 1);
}

// A line break, and the indentation of the line that holds `at`.
std::string break_as_at(std::string_view text, size_t at) {
    const size_t line = text.rfind('\n', at) + 1;
    return '\n' + std::string(text.substr(line, text.find_first_not_of(" \t", line) - line));
}

// The bracket that is open before `end`. Those in strings are taken to be in pairs.
size_t open_bracket(std::string_view text, size_t end) {
    for (int depth = 0; end-- > 0;) {
        depth += (text[end] == '}' || text[end] == ']') - (text[end] == '{' || text[end] == '[');
        if (depth < 0) {
            return end;
        }
    }
    return NOWHERE;
}

// As between the same two bytes before. The text ends in the first of them.
space_guess space_as_before(std::string_view text, char next, const std::string & otherwise) {
    for (size_t at = text.size() - 1; at > 0 && (at = text.rfind(text.back(), at - 1)) != NOWHERE;) {
        if (text[text.find_first_not_of(WHITE_SPACE, at + 1)] == next) {
            return { space_after(text, at) };
        }
    }
    return { otherwise, false };
}

// The text ends in something else than white space.
space_guess whole_space(std::string_view text, char next) {
    const char   last    = text.back();
    const size_t bracket = open_bracket(text, text.size());
    if (next == ',' || next == ':') {
        return {};
    }
    if (last == ':' && bracket != NOWHERE) {
        return { space_after_key(text.substr(0, text.size() - 1)) };
    }
    if (bracket == text.size() - 1) {
        const size_t outer = open_bracket(text, bracket);
        if (outer == NOWHERE || space_after(text, outer).find('\n') == NOWHERE) {
            return { outer == NOWHERE && last == '{' ? "\n  " : "", false };
        }
        const std::string inner = space_after(text, outer);
        const size_t      step  = inner.size() - std::min(inner.size(), break_as_at(text, outer).size());
        return { break_as_at(text, bracket) + inner.substr(inner.size() - step), last == '{' };
    }
    const std::string first = bracket == NOWHERE ? "" : space_after(text, bracket);
    if (first.find('\n') != NOWHERE && (last == ',' || next == '}' || next == ']')) {
        return { last == ',' ? first : break_as_at(text, bracket) };
    }
    return space_as_before(text, next, last == ',' ? space_after_key(text) : "");
}

}  // namespace

space_guess space_before(std::string_view text, char next) {
    const size_t end = text.find_last_not_of(WHITE_SPACE) + 1;
    if (end == 0) {
        return {};
    }
    const std::string_view written = text.substr(end);

    space_guess guess = whole_space(text.substr(0, end), next);
    guess.text        = guess.text.compare(0, written.size(), written) == 0 ? guess.text.substr(written.size()) : "";
    return guess;
}

}  // namespace dspark
