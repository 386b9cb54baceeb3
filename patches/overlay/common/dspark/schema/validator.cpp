#include "validator.h"

#include "common.h"

#include <algorithm>
#include <cmath>

namespace dspark {

namespace {

constexpr size_t MAX_CHECK_DEPTH = 300;  // a Mac gives a thread 512 KiB of stack

validator::outcome unless(bool is_kept) {
    return is_kept ? std::nullopt : validator::outcome(violation{});
}

// For the pairs of keywords that begin with min and max.
bool is_within(const keyword & rule, long double amount) {
    return string_starts_with(rule.name, "min") ? amount >= rule.number() : amount <= rule.number();
}

bool fits_number(const keyword & rule, long double value) {
    const long double given = rule.number();
    if (rule.name != "multipleOf") {
        return rule.name == "exclusiveMinimum" ? value > given :
               rule.name == "exclusiveMaximum" ? value < given :
                                                 is_within(rule, value);
    }
    if (type_of(*rule.value) == TYPE_INTEGER) {
        return std::fmod(value, given) == 0;
    }
    // Decimal fractions are not exact in binary, so the quotient may miss a whole number by its last bits.
    const double quotient = double(value) / double(given);
    return std::isfinite(quotient) && std::abs(quotient - std::round(quotient)) <= 1e-15 * std::abs(quotient);
}

}  // namespace

std::string violation::described() const {
    return "`" + keyword + "`" + (under.empty() ? "" : " under `" + under + "`") + " is broken" +
           (place.empty() ? "" : " at " + place);
}

bool validator::fits_all(const std::vector<const schema *> & nodes, const json & value) {
    return std::none_of(nodes.begin(), nodes.end(),
                        [&](const schema * node) { return check(*node, value).has_value(); });
}

validator::outcome validator::check(const schema & node, const json & value, evaluated * outer) {
    const json_type type = type_of(value);
    evaluated       seen(type & (TYPE_ARRAY | TYPE_OBJECT) ? value.size() : 0);
    budget.spend((1 + node.keywords.size()) * (1 + seen.size()));
    if (scope.size() == MAX_CHECK_DEPTH) {
        scope.clear();
        throw std::invalid_argument("The schema's `$ref` never ends, or the value is nested too deeply to check.");
    }
    scope.push_back(node.home);

    outcome found = unless(!node.is_false);
    for (auto rule = node.keywords.begin(); !found && rule != node.keywords.end(); ++rule) {
        if (rule->applies_to & type) {
            found = rule->applies_to == TYPE_ANY ? check_in_place(node, *rule, value, seen) :
                    type == TYPE_OBJECT          ? check_object(*rule, value, seen) :
                    type == TYPE_ARRAY           ? check_array(node, *rule, value, seen) :
                    type == TYPE_STRING          ? unless(fits_text(*rule, value.get<std::string>())) :
                                                   unless(fits_number(*rule, number_of(value)));
        }
        if (found && found->keyword.empty()) {
            found->keyword = rule->name;
        }
    }
    scope.pop_back();
    for (size_t i = 0; outer && !found && i < seen.size(); i++) {
        (*outer)[i] = (*outer)[i] || seen[i];
    }
    return found;
}

validator::outcome validator::check_in_place(const schema &  node,
                                             const keyword & rule,
                                             const json &    value,
                                             evaluated &     seen) {
    if (rule.name == "type") {
        return unless(rule.types & type_of(value));
    }
    if (rule.name == "enum" || rule.name == "const") {
        const std::string text = canonical(value);
        budget.spend(text.size() / 8);
        return unless(rule.allowed.count(text));
    }
    if (rule.name == "anyOf" || rule.name == "oneOf") {
        return check_union(rule, value, seen);
    }
    if (rule.name == "not") {
        return unless(check(rule.only(), value).has_value());
    }
    if (rule.name == "if") {
        const keyword * branch = node.find(check(rule.only(), value, &seen) ? "else" : "then");
        outcome         found  = branch ? check(branch->only(), value, &seen) : std::nullopt;
        if (found) {
            (found->keyword.empty() ? found->keyword : found->under) = branch->name;
        }
        return found;
    }
    for (size_t i = 0; !rule.text.empty() && i < scope.size(); i++) {
        if (scope[i]->dynamic_anchors.count(rule.text)) {
            return check(*scope[i]->dynamic_anchors.at(rule.text), value, &seen);
        }
    }
    for (const auto & part : rule.parts) {  // allOf, or a reference
        if (outcome found = check(*part.second, value, &seen)) {
            return found;
        }
    }
    return {};
}

// Where no branch fits, one that takes the value's type tells the most.
validator::outcome validator::check_union(const keyword & rule, const json & value, evaluated & seen) {
    violation nearest;
    size_t    n_fitting = 0;
    for (const auto & part : rule.parts) {
        const outcome found = check(*part.second, value, &seen);
        n_fitting += !found;
        if (found && !found->keyword.empty() && nearest.keyword.empty() &&
            (found->keyword != "type" || !found->place.empty())) {
            nearest = { found->keyword, found->place, rule.name };
        }
    }
    return n_fitting == 0 ? nearest : unless(n_fitting == 1 || rule.name == "anyOf");
}

validator::outcome validator::check_part(const schema & node, const json & part, const std::string & step) {
    outcome found = check(node, part);
    if (found) {
        found->place = "/" + step + found->place;
    }
    return found;
}

bool validator::fits_text(const keyword & rule, const std::string & text) {
    budget.spend(text.size() / 8);
    if (rule.name == "pattern" || rule.name == "format") {
        return patterns.finds(rule.text, text);
    }
    return is_within(rule, std::count_if(text.begin(), text.end(), [](char c) { return (c & 0xc0) != 0x80; }));
}

validator::outcome validator::check_array(const schema &  node,
                                          const keyword & rule,
                                          const json &    value,
                                          evaluated &     seen) {
    if (rule.name == "uniqueItems") {
        std::unordered_set<std::string> distinct;
        for (const json & item : value) {
            budget.spend(distinct.insert(canonical(item)).first->size() / 8);
        }
        return unless(distinct.size() == value.size() || !rule.value->get<bool>());
    }
    if (rule.name == "contains") {
        return check_contains(node, rule, value, seen);
    }
    if (rule.value->is_number()) {
        return unless(is_within(rule, value.size()));
    }
    // Each of prefixItems, items and unevaluatedItems takes what those before it have left.
    const bool is_prefix = rule.name == "prefixItems";
    for (size_t i = 0; i < (is_prefix ? std::min(value.size(), rule.parts.size()) : value.size()); i++) {
        if (!seen[i]) {
            if (outcome found = check_part(*rule.parts[is_prefix ? i : 0].second, value.at(i), std::to_string(i))) {
                return found;
            }
            seen[i] = true;
        }
    }
    return {};
}

validator::outcome validator::check_contains(const schema &  node,
                                             const keyword & rule,
                                             const json &    value,
                                             evaluated &     seen) {
    size_t n_fitting = 0;
    for (size_t i = 0; i < value.size(); i++) {
        if (!check(rule.only(), value.at(i))) {
            seen[i] = true;
            n_fitting++;
        }
    }
    for (const keyword * limit : { node.find("minContains"), node.find("maxContains") }) {
        if (limit && !is_within(*limit, n_fitting)) {
            return violation{ limit->name };
        }
    }
    return unless(n_fitting > 0 || node.find("minContains"));
}

validator::outcome validator::check_object(const keyword & rule, const json & value, evaluated & seen) {
    const auto has = [&](const std::string & name) {
        budget.spend(1 + value.size() / 8);
        return value.contains(name);
    };
    const auto check_names = [&](const json & names) -> outcome {
        for (const json & name : names) {
            if (!has(name.get<std::string>())) {
                return violation{ "", "/" + name.get<std::string>() };
            }
        }
        return {};
    };
    if (rule.name == "required") {
        return check_names(*rule.value);
    }
    outcome found;
    if (rule.name == "dependentRequired") {
        for (const auto & [name, needed] : rule.value->items()) {
            found = !found && needed.is_array() && has(name) ? check_names(needed) : found;
        }
        return found;
    }
    if (rule.name == "dependentSchemas") {
        for (const auto & [name, needed] : rule.parts) {
            found = !found && has(name) ? check(*needed, value, &seen) : found;
        }
        return found;
    }
    return rule.value->is_number() ? unless(is_within(rule, value.size())) : check_members(rule, value, seen);
}

std::vector<const schema *> validator::schemas_of_member(const keyword & rule, const std::string & name) {
    std::vector<const schema *> found;
    if (rule.name == "patternProperties") {
        for (const auto & [pattern, part] : rule.parts) {
            if (patterns.finds(pattern, name)) {
                found.push_back(part);
            }
        }
    } else if (rule.by_name.count(name)) {
        found.push_back(rule.by_name.at(name));
    }
    return found;
}

validator::outcome validator::check_members(const keyword & rule, const json & value, evaluated & seen) {
    // additionalProperties and unevaluatedProperties take what the keywords before them have left.
    const bool takes_rest = rule.name == "additionalProperties" || rule.name == "unevaluatedProperties";

    auto is_seen = seen.begin();
    for (auto item = value.begin(); item != value.end(); ++item, ++is_seen) {
        const std::string name = item.key();
        if (rule.name == "propertyNames" && check(rule.only(), json(name))) {
            return violation{ "", "/" + name };
        }
        for (const schema * part :
             takes_rest && !*is_seen ? std::vector{ &rule.only() } : schemas_of_member(rule, name)) {
            if (outcome found = check_part(*part, *item, name)) {
                return found;
            }
            *is_seen = true;
        }
    }
    return {};
}

}  // namespace dspark
