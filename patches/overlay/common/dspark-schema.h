// Helps llama.cpp to read a JSON schema: rewrites what it would refuse or pass over, and bounds its work.
#pragma once

#include "dspark-pattern.h"

#include <functional>
#include <optional>
#include <set>

// An object with any number of properties, whose names follow a schema.
struct dspark_schema_map : common_chat_schema_object {
    common_chat_schema_ptr names;

    // Given the rules of a name and a value.
    static std::string rule(const std::string & name, const std::string & value);
};

// One for each document. Its refusals are std::invalid_argument.
class dspark_schema_reader {
  public:
    using resolver = std::function<const common_json &(const std::string & reference)>;

    dspark_schema_reader(const common_json & root, resolver resolve);

    // For each subschema: another to read in its place, which allows nothing more, or nothing if it will do as it is.
    std::optional<common_json> simplified(const common_json & schema, const std::string & path);

    // Others walk through unions and references without remembering where they have been.
    void spend_on_unions(const common_chat_schema & schema);

    static bool is_map(const common_json & schema);

  private:
    common_json copy_of(const common_json & schema);
    bool        has_pattern(const common_json & value, int depth = 0);
    bool        has_pattern_beside(const common_json & schema, const std::string & keyword, int depth = 0);
    void        merge(common_json & whole, const common_json & part, int depth);

    std::optional<common_json> without_false(const common_json & schema);
    std::optional<common_json> with_patterns_inside(const common_json & schema);
    std::optional<common_json> with_matching_values(const common_json & schema);
    std::optional<common_json> with_plain_names(const common_json & schema);

    resolver                             resolve;
    dspark_budget                        budget;
    dspark_patterns                      patterns;
    std::set<const common_chat_schema *> open_unions;
};
