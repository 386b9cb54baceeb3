// The grammar of a number between bounds, and of the multiples of a step.
#pragma once

#include "dspark/bounds/work-budget.h"
#include "rules.h"
#include "values.h"

namespace dspark {

struct number_rules {
    struct bound {
        json value        = {};  // null for none
        bool is_exclusive = false;
    };

    bound lowest = {}, highest = {};
    json  step       = {};
    bool  is_integer = false;

    void raise_lowest(const json & value, bool is_exclusive);
    void lower_highest(const json & value, bool is_exclusive);
    bool is_empty() const;
};

// A rule's name. A bound or a step with too many digits is left to the validator. Python writes very small and very
// large numbers with an exponent, which is allowed where all of those are in range.
std::string number_rule(const number_rules & number, bool is_python, rule_list & rules, work_budget & budget);

}  // namespace dspark
