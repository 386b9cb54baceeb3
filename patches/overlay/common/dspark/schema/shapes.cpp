#include "shapes.h"

#include "common.h"

#include <algorithm>

namespace dspark {

namespace {

using schemas = std::vector<const schema *>;

constexpr int LONGEST_COUNT = 1 << 30;

// One branch of each union, with everything that must hold beside it.
struct conjunction {
    schemas                      parts  = {};
    std::vector<const keyword *> unions = {};

    std::vector<const keyword *> all(std::initializer_list<std::string_view> names) const {
        std::vector<const keyword *> found;
        for (const schema * part : parts) {
            for (const std::string_view name : names) {
                if (const keyword * rule = part->find(name)) {
                    found.push_back(rule);
                }
            }
        }
        return found;
    }

    bool has(std::initializer_list<std::string_view> names) const { return !all(names).empty(); }

    schemas subschemas(std::string_view name) const {
        schemas found;
        for (const keyword * rule : all({ name })) {
            found.push_back(&rule->only());
        }
        return found;
    }

    // Narrows a range to a pair of keywords. False if that leaves nothing.
    bool narrow(int & least, int & most, std::string_view lower, std::string_view upper) const {
        for (const keyword * rule : all({ lower })) {
            least = std::max<int>(least, std::min<long double>(rule->number(), LONGEST_COUNT));
        }
        for (const keyword * rule : all({ upper })) {
            most = rule->number() < (most < 0 ? LONGEST_COUNT : most) ? int(rule->number()) : most;
        }
        return most < 0 || least <= most;
    }

    // Then what counts as evaluated depends on more than `parts`.
    bool is_conditional() const { return has({ "if", "dependentSchemas", "contains", "$dynamicRef" }); }
};

// A schema that describes an object, a list or a text and gives no type means that type.
unsigned types_of(const conjunction & all) {
    unsigned types = TYPE_ANY;
    for (const keyword * rule : all.all({ "type" })) {
        types &= rule->types;
    }
    if (all.has({ "type", "enum", "const" })) {
        return types;
    }
    const auto formats = all.all({ "format" });
    const bool is_text = std::any_of(formats.begin(), formats.end(), [](const keyword * k) { return k->applies_to; });
    return all.has({ "properties", "additionalProperties" })           ? TYPE_OBJECT :
           all.has({ "items", "prefixItems" })                         ? TYPE_ARRAY :
           is_text || all.has({ "pattern", "minLength", "maxLength" }) ? TYPE_STRING :
                                                                         TYPE_ANY;
}

bool read_text(const conjunction & all, text_rules & text) {
    const auto patterns = all.all({ "pattern" });
    for (const keyword * rule : all.all({ "pattern", "format" })) {
        if (patterns.size() == 1 && rule == patterns[0]) {
            text.pattern = rule->text;
        } else if (!rule->text.empty()) {
            text.conditions.push_back(rule->text);
        }
    }
    return all.narrow(text.min_length, text.max_length, "minLength", "maxLength");
}

bool read_number(const conjunction & all, shape & made) {
    for (const keyword * rule : all.all({ "minimum", "exclusiveMinimum" })) {
        made.number.raise_lowest(*rule->value, rule->name != "minimum");
    }
    for (const keyword * rule : all.all({ "maximum", "exclusiveMaximum" })) {
        made.number.lower_highest(*rule->value, rule->name != "maximum");
    }
    for (const keyword * rule : all.all({ "multipleOf" })) {
        made.number.step = *rule->value;
    }
    made.number.is_integer = made.type == TYPE_INTEGER;
    return !made.number.is_empty();
}

class shape_reader {
  public:
    shape_reader(const document & source, std::map<schemas, choice> & choices) :
        budget(source.new_budget()),
        checker(budget),
        choices(choices) {}

    const choice * choice_of(const schemas & given) {
        schemas sources;
        for (const schema * node : given) {
            // Every use of a definition then shares its rules.
            for (int hops = 0; hops < 32 && node->keywords.size() == 1 && node->find("$ref"); hops++) {
                node = &node->keywords[0].only();
            }
            budget.spend(1 + sources.size());
            if ((node->is_false || !node->keywords.empty()) && !std::count(sources.begin(), sources.end(), node)) {
                sources.push_back(node);
            }
        }
        const auto [place, is_new] = choices.try_emplace(sources, choice{ sources });
        choice & made              = place->second;
        if (is_new) {
            descend([&] {
                conjunction all;
                if (std::all_of(sources.begin(), sources.end(), [&](const schema * node) { return add(all, *node); })) {
                    add_branches(all, 0, made);
                }
            });
            made.is_done = true;
        }
        return &made;
    }

  private:
    template <typename action> void descend(const action & act) {
        if (++depth > 2 * COMMON_RECURSIVE_LIMIT) {
            throw std::invalid_argument("The schema is nested too deeply once its references are followed.");
        }
        act();
        depth--;
    }

    // False if no value can fit.
    bool add(conjunction & all, const schema & node) {
        budget.spend(4 + all.parts.size());
        if (std::count(all.parts.begin(), all.parts.end(), &node)) {
            return true;
        }
        all.parts.push_back(&node);
        bool is_possible = !node.is_false;
        for (const keyword & rule : node.keywords) {
            if (rule.name == "anyOf" || rule.name == "oneOf") {
                all.unions.push_back(&rule);
            } else if (rule.name == "not") {
                is_possible &= rule.only().is_false || !rule.only().keywords.empty();
            } else if (rule.name == "allOf" || rule.name == "$ref") {
                descend([&] {
                    for (const auto & part : rule.parts) {
                        is_possible = is_possible && add(all, *part.second);
                    }
                });
            }
        }
        return is_possible;
    }

    void add_branches(const conjunction & all, size_t n_chosen, choice & made) {
        if (n_chosen == all.unions.size()) {
            return add_shapes(all, made);
        }
        for (const auto & branch : all.unions[n_chosen]->parts) {
            if (conjunction more = all; add(more, *branch.second)) {
                descend([&] { add_branches(more, n_chosen + 1, made); });
            }
        }
    }

    void add_constants(const json & values, const conjunction & all, choice & made) {
        for (const json & value : values) {
            budget.spend(16 + value.dump_safe().size());
            if (fits_branch(all, value)) {
                made.constants.push_back(value);
                made.types |= type_of(value);
            }
        }
    }

    // Checking each union again for each of its branches would take quadratic time.
    bool fits_branch(const conjunction & all, const json & value) {
        schemas plain;
        std::copy_if(all.parts.begin(), all.parts.end(), std::back_inserter(plain), [&](const schema * part) {
            return all.unions.empty() ||
                   !(part->find("anyOf") || part->find("oneOf") || part->find("allOf") || part->find("$ref"));
        });
        return (type_of(value) & types_of(all)) && checker.fits_all(plain, value);
    }

    void add_shapes(const conjunction & all, choice & made) {
        budget.spend(64 + 16 * all.parts.size());
        if (const auto listed = all.all({ "const", "enum" }); !listed.empty()) {
            const json & values = *listed.back()->value;
            return add_constants(listed.back()->name == "enum" ? values : json::array({ values }), all, made);
        }
        const unsigned types = types_of(all);
        if (types & (TYPE_NULL | TYPE_BOOLEAN)) {
            add_constants(json::array({ true, false, nullptr }), all, made);
        }
        for (const unsigned kind : { TYPE_OBJECT, TYPE_ARRAY, TYPE_STRING, TYPE_NUMBER }) {
            shape next = { kind & types };
            if (next.type && (kind == TYPE_OBJECT ? read_object(all, next) :
                              kind == TYPE_ARRAY  ? read_array(all, next) :
                              kind == TYPE_STRING ? read_text(all, next.text) :
                                                    read_number(all, next))) {
                made.types |= next.type;
                made.shapes.push_back(std::move(next));
            }
        }
    }

    // The schemas for an item, or for all that follow the listed ones.
    schemas schemas_of_item(const conjunction & all, size_t index) {
        budget.spend(all.parts.size());
        schemas found;
        for (const schema * part : all.parts) {
            const keyword * first = part->find("prefixItems");
            if (first && index < first->parts.size()) {
                found.push_back(first->parts[index].second);
            } else if (const keyword * rest = part->find("items")) {
                found.push_back(&rest->only());
            }
        }
        return found.empty() ? schemas_of_unevaluated(all, "unevaluatedItems") : found;
    }

    static schemas schemas_of_unevaluated(const conjunction & all, std::string_view name) {
        const schemas found = all.subschemas(name);
        return found.size() == 1 && !all.is_conditional() ? found : schemas();
    }

    bool read_array(const conjunction & all, shape & made) {
        size_t n_first = 0;
        for (const keyword * rule : all.all({ "prefixItems" })) {
            n_first = std::max(n_first, rule->parts.size());
        }
        while (made.first_items.size() < n_first && made.most < 0) {
            const choice * item = choice_of(schemas_of_item(all, made.first_items.size()));
            item->is_impossible() ? void(made.most = made.first_items.size()) : made.first_items.push_back(item);
        }
        made.other_items = choice_of(schemas_of_item(all, n_first));

        // Whoever lists the items of an array, and says nothing of others, means a tuple.
        const bool is_tuple = n_first > 0 && all.has({ "type" }) && !all.has({ "minItems", "unevaluatedItems" });
        if (made.most < 0 && (made.other_items->is_impossible() || (is_tuple && !all.has({ "items", "contains" })))) {
            made.most = n_first;
        }
        for (const keyword * rule : all.all({ "uniqueItems" })) {
            made.is_unique |= rule->value->get<bool>();
        }
        if (!all.narrow(made.least, made.most, "minItems", "maxItems")) {
            return false;
        }
        if (made.most >= 0 && size_t(made.most) < made.first_items.size()) {
            made.first_items.resize(made.most);
        }
        made.least = is_tuple ? made.first_items.size() : made.least;
        return true;
    }

    schemas schemas_of_member(const conjunction & all, const std::string & name) {
        budget.spend(4 * all.parts.size() + name.size());
        schemas found;
        for (const schema * part : all.parts) {
            const size_t n_before = found.size();
            for (const keyword * rule : { part->find("properties"), part->find("patternProperties") }) {
                for (const schema * given : rule ? checker.schemas_of_member(*rule, name) : schemas()) {
                    found.push_back(given);
                }
            }
            if (const keyword * rest = part->find("additionalProperties"); rest && found.size() == n_before) {
                found.push_back(&rest->only());
            }
        }
        return found.empty() ? schemas_of_unevaluated(all, "unevaluatedProperties") : found;
    }

    // False if a required one is impossible.
    bool read_properties(const conjunction & all, const choice & names, shape & made) {
        std::vector<std::string> listed;
        std::set<std::string>    required, seen;
        for (const keyword * rule : all.all({ "properties" })) {
            for (const auto & part : rule->parts) {
                listed.push_back(part.first);
            }
        }
        for (const keyword * rule : all.all({ "required" })) {
            for (const json & name : *rule->value) {
                listed.push_back(*required.insert(name.get<std::string>()).first);
            }
        }
        for (const json & name : names.constants) {
            if (name.is_string()) {
                listed.push_back(name.get<std::string>());
            }
        }
        for (const std::string & name : listed) {
            const choice * value = choice_of(schemas_of_member(all, name));
            if (value->is_impossible() || !checker.fits_all(names.sources, json(name))) {
                if (required.count(name)) {
                    return false;
                }
            } else if (seen.insert(name).second) {
                made.properties.push_back({ name, value, required.count(name) > 0 });
            }
        }
        return true;
    }

    void add_others(const text_rules & name, const conjunction & all, shape & made) {
        // What holds for a name that matches a pattern, or none.
        const auto add_entry = [&](const std::string & condition, const schemas & values, bool is_unasked) {
            if (const choice * value = choice_of(values); !value->is_impossible()) {
                auto & conditions = made.others.emplace_back(other_members{ name, value, is_unasked }).name.conditions;
                conditions.insert(conditions.end(), !condition.empty(), condition);
            }
        };
        std::string no_pattern;
        for (const keyword * rule : all.all({ "patternProperties" })) {
            for (const auto & [pattern, value] : rule->parts) {
                budget.spend(64 + pattern.size());
                add_entry(pattern, { value }, false);
                no_pattern += "(?![^]*(?:" + pattern + "))";
            }
        }
        const bool is_asked =
            !all.has({ "properties", "patternProperties" }) || all.is_conditional() ||
            all.has({ "additionalProperties", "unevaluatedProperties", "minProperties", "dependentRequired", "not" });
        const schemas values = all.subschemas("additionalProperties");
        if (is_asked || !made.properties.empty()) {  // an empty list of properties means none
            add_entry(no_pattern.empty() ? "" : "^" + no_pattern,
                      values.empty() ? schemas_of_unevaluated(all, "unevaluatedProperties") : values, !is_asked);
        }
    }

    bool read_object(const conjunction & all, shape & made) {
        const choice * names = choice_of(all.subschemas("propertyNames"));
        if (!read_properties(all, *names, made)) {
            return false;
        }
        if (!names->is_done) {
            add_others({}, all, made);
        }
        for (size_t i = 0; names->is_done && i < names->shapes.size(); i++) {
            if (names->shapes[i].type == TYPE_STRING) {
                add_others(names->shapes[i].text, all, made);
            }
        }
        for (const schema * rest : all.subschemas("additionalProperties")) {
            made.is_closed |= rest->is_false;
        }
        return all.narrow(made.least, made.most, "minProperties", "maxProperties");
    }

    work_budget                 budget;
    validator                   checker;
    std::map<schemas, choice> & choices;
    int                         depth = 0;
};

}  // namespace

shaped_schema::shaped_schema(json given) : source(std::move(given)) {
    root = shape_reader(source, choices).choice_of({ &source.root() });
}

std::shared_ptr<const shaped_schema> shaped_schema::whole(const json & given) {
    const auto shaped = std::make_shared<const shaped_schema>(given);
    shaped->source.require_whole();
    if (shaped->root->is_impossible()) {
        throw std::invalid_argument("No value fits the schema: it is false, or its keywords contradict each other.");
    }
    return shaped;
}

std::shared_ptr<const shaped_schema> shaped_schema::usable(const json & given) {
    try {
        if (const auto shaped = std::make_shared<const shaped_schema>(given); !shaped->root->is_impossible()) {
            return shaped;
        }
    } catch (const std::invalid_argument &) {
    }
    return std::make_shared<const shaped_schema>(json::object());
}

}  // namespace dspark
