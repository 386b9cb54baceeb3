// Turns a JSON schema's pattern into a grammar that has one way to read any text.
#pragma once

#include "matcher.h"

namespace dspark {

// What a string must be. Its lengths count characters.
struct text_rules {
    std::string              pattern    = {};  // without anchors, it is taken to mean the whole string
    std::vector<std::string> conditions = {};  // more patterns, each of which may match anywhere
    int                      min_length = 0;
    int                      max_length = -1;  // -1 for any

    bool has_patterns() const { return !pattern.empty() || !conditions.empty(); }

    bool is_any() const { return !has_patterns() && min_length == 0 && max_length < 0; }
};

struct string_quoting {
    char quote     = 0;  // 0 for text that is written as it is, without escapes
    bool is_python = false;
};

// Its refusals are std::invalid_argument, and name the pattern and the cause. All calls share one limit on their work.
class pattern_rules {
  public:
    // A rule's name. The first time, it adds that rule and those that it uses to `rules`.
    std::string rule(const text_rules & string, string_quoting quoting, std::string & rules);

  private:
    work_budget budget = { 10'000'000, "it needs too many states, alone or with the other patterns" };

    std::map<std::tuple<std::string, std::vector<std::string>, int, int, char, bool>, std::string> names;
};

// Looks for patterns in texts, as JSON Schema defines it.
class pattern_search {
  public:
    explicit pattern_search(work_budget & budget) : budget(budget) {}

    bool finds(const std::string & pattern, const std::string & text);

  private:
    work_budget &                          budget;
    std::map<std::string, pattern_matcher> matchers;
};

// A pattern that matches the text.
std::string regex_escaped(const std::string & text);

}  // namespace dspark
