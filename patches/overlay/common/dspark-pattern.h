// Turns a JSON schema's pattern into a grammar that has one way to read any text.
#pragma once

#include "dspark-budget.h"
#include "ggml.h"  // json-schema.h needs it first
#include "json-schema.h"

// A string that is written as it is, without quotes or escapes.
struct dspark_bare_string : common_chat_schema_string {
    std::string guard;  // a second pattern, which keeps the text apart from what surrounds it
};

// Its refusals are std::invalid_argument, and name the pattern and the cause. All calls share one limit on their work.
class dspark_patterns {
  public:
    // A rule's body and, the first time, a line for each rule that it uses. The string's lengths are obeyed too.
    std::string grammar(const common_chat_schema_string & string);

    std::vector<bool> matches(const std::string & pattern, const std::vector<std::string> & texts);

  private:
    dspark_budget budget = { 10'000'000, "it needs too many states, alone or with the other patterns" };

    std::map<std::string, std::string> bodies;
};
