// Writes the grammar of a schema's shapes.
#pragma once

#include "rules.h"
#include "shapes.h"

namespace dspark {

// One for each grammar, whose schemas share its limits. They must outlive it.
class grammar_writer {
  public:
    // The second is for a model's calls, which it may also write with members that the schema merely allows.
    enum notation { JSON_ONLY, JSON_OR_PYTHON };

    // Past its limits, a strict one throws std::invalid_argument. Another allows more, and leaves that to the validator.
    grammar_writer(notation spelt_as, bool is_strict);

    // For the schemas that follow.
    void spell_as(notation spelt_as);

    bool has_room();

    // Each of these returns a rule's name.
    std::string value(const choice & given);
    std::string value(const shape & given);
    std::string any_of(const std::vector<json> & constants);
    std::string constant(const json & given);

    // Text without quotes. Nothing if the rules cannot be kept and this writer is not strict.
    std::optional<std::string> bare_text(const text_rules & given);

    // Members in any order, each followed by `separator` if another comes, with every required one among them.
    std::string any_order(const std::vector<std::string> & required,
                          const std::vector<std::string> & optional,
                          const std::string &              separator);

    // Characters that are not `barred`, and that make none of the object's listed names.
    std::string unlisted_name(const shape & object, const std::string & barred);

    rule_list         rules;
    const std::string space;

  private:
    std::string quotes() const { return is_python ? "\"'" : "\""; }

    std::optional<std::string> patterned(text_rules given, string_quoting quoting);
    std::string                text(const text_rules & given);
    std::string                number(const number_rules & given);
    std::string                array(const shape & given);
    std::string                distinct_items(const shape & given);
    std::string                object(const shape & given);
    std::string                in_order(const std::vector<std::string> & required,
                                        const std::vector<std::string> & optional,
                                        const std::string &              more);
    std::string                other_name(const shape & object, const text_rules & given);
    std::string                anything();
    std::string                alternatives_of(const choice & given);

    bool              is_python;
    const bool        is_strict;
    const std::string comma;
    size_t            n_constant_bytes = 0;
    pattern_rules     patterns;
    work_budget       number_budget = { 4'000'000, "The schemas have too many numbers with bounds or a `multipleOf`." };

    std::map<const choice *, std::string>              names;
    std::deque<std::pair<std::string, const choice *>> unwritten;
    std::shared_ptr<const shaped_schema>               any_schema;
};

// A whole grammar for JSON. Throws std::invalid_argument, with the cause, for a schema that cannot be obeyed.
std::string grammar_of(const json & given);

}  // namespace dspark
