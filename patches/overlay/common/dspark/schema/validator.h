// Says whether a value keeps to a schema, by every keyword of draft 2020-12.
#pragma once

#include "document.h"
#include "dspark/pattern/pattern.h"

#include <optional>

namespace dspark {

struct violation {
    std::string keyword = {};
    std::string place   = {};  // a JSON pointer into the value
    std::string under   = {};  // the union of which no branch fits, if any

    std::string described() const;
};

// Its calls throw std::invalid_argument once the budget is spent, or where references never end.
class validator {
  public:
    using outcome = std::optional<violation>;

    explicit validator(work_budget & budget) : budget(budget), patterns(budget) {}

    outcome check(const schema & node, const json & value) { return check(node, value, nullptr); }

    bool fits_all(const std::vector<const schema *> & nodes, const json & value);

    // Those that `properties` or `patternProperties` gives a member.
    std::vector<const schema *> schemas_of_member(const keyword & rule, const std::string & name);

  private:
    using evaluated = std::vector<bool>;  // for each item or member

    outcome check(const schema & node, const json & value, evaluated * outer);
    outcome check_in_place(const schema & node, const keyword & rule, const json & value, evaluated & seen);
    outcome check_union(const keyword & rule, const json & value, evaluated & seen);
    outcome check_array(const schema & node, const keyword & rule, const json & value, evaluated & seen);
    outcome check_contains(const schema & node, const keyword & rule, const json & value, evaluated & seen);
    outcome check_object(const keyword & rule, const json & value, evaluated & seen);
    outcome check_members(const keyword & rule, const json & value, evaluated & seen);
    outcome check_part(const schema & node, const json & part, const std::string & step);
    bool    fits_text(const keyword & rule, const std::string & text);

    work_budget &                 budget;
    pattern_search                patterns;
    std::vector<const resource *> scope;  // of each schema that is being checked, outermost first
};

}  // namespace dspark
