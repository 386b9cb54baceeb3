#include "dspark-schema.h"

#include "common.h"

#include <algorithm>

namespace {

// Without the copy that common_json::value() makes.
const common_json & member(const common_json & schema, const std::string & key) {
    static const common_json none;
    return schema.is_object() && schema.contains(key) ? schema.at(key) : none;
}

bool is_false(const common_json & schema) {
    return schema.is_boolean() && !schema.get<bool>();
}

bool is_one_of(const std::string & key, std::initializer_list<const char *> keys) {
    return std::find(keys.begin(), keys.end(), key) != keys.end();
}

bool is_inert(const std::string & key) {
    return is_one_of(key, { "$defs", "definitions", "default", "examples" });
}

common_json both(const common_json & a, const common_json & b) {
    return common_json::object({ { "allOf", common_json::array({ a, b }) } });
}

}  // namespace

std::string dspark_schema_map::rule(const std::string & name, const std::string & value) {
    const std::string entry = name + R"( ":" space )" + value;
    return R"("{" space ()" + entry + R"( ("," space )" + entry + R"()*)? space "}")";
}

// In proportion to its size, since a request can hold any number of schemas.
dspark_schema_reader::dspark_schema_reader(const common_json & root, resolver resolve) :
    resolve(std::move(resolve)),
    budget(std::min<size_t>(65536 + 128 * root.dump().size(), 64 << 20),
           "The schema is too large once its references and unions are written out.") {}

bool dspark_schema_reader::is_map(const common_json & schema) {
    return member(member(schema, "propertyNames"), "pattern").is_string();
}

common_json dspark_schema_reader::copy_of(const common_json & schema) {
    budget.spend(schema.dump().size());
    return schema;
}

// Not through references.
bool dspark_schema_reader::has_pattern(const common_json & value, int depth) {
    budget.spend(1);
    if (depth > 2 * COMMON_RECURSIVE_LIMIT) {
        throw std::invalid_argument("it is nested too deeply");
    }
    if (value.is_object()) {
        return has_pattern_beside(value, "", depth);
    }
    return value.is_array() && std::any_of(value.begin(), value.end(),
                                           [&](const common_json & item) { return has_pattern(item, depth + 1); });
}

bool dspark_schema_reader::has_pattern_beside(const common_json & schema, const std::string & keyword, int depth) {
    for (const auto & [key, value] : schema.items()) {
        if (key != keyword && !is_inert(key) &&
            ((key == "pattern" && value.is_string()) || key == "patternProperties" || has_pattern(value, depth + 1))) {
            return true;
        }
    }
    return false;
}

// Makes `whole` demand what `part` does too.
void dspark_schema_reader::merge(common_json & whole, const common_json & part, int depth) {
    if (depth > 32 || is_false(part)) {
        throw std::invalid_argument(depth > 32 ? "its allOf and $ref are nested too deeply" : "a part of it is false");
    }
    if (!part.is_object()) {
        return;
    }
    for (const auto & [key, value] : part.items()) {
        budget.spend(64 + whole.size());
        if (key == "$ref" && value.is_string()) {
            merge(whole, resolve(value.get<std::string>()), depth + 1);
        } else if (key == "allOf" && value.is_array()) {
            for (const common_json & inner : value) {
                merge(whole, inner, depth + 1);
            }
        } else if (is_inert(key)) {
            continue;
        } else if (!whole.contains(key)) {
            whole[key] = copy_of(value);
        } else if (common_json & ours = whole.at(key); copy_of(ours) == copy_of(value)) {
            continue;
        } else if (key == "pattern" && ours.is_string() && value.is_string()) {
            ours = "^(?=[^]*(?:" + ours.get<std::string>() + "))(?=[^]*(?:" + value.get<std::string>() + "))";
        } else if (key == "properties" && ours.is_object() && value.is_object()) {
            for (const auto & [name, property] : value.items()) {
                budget.spend(ours.size() / 4);
                ours[name] = ours.contains(name) ? both(ours.at(name), property) : property;
            }
        } else if (key == "required" && ours.is_array() && value.is_array()) {
            ours.insert(value);
        } else if (is_one_of(key, { "items", "additionalProperties" }) && ours.is_object() && value.is_object()) {
            ours = both(ours, value);
        } else if (ours.is_number() && value.is_number()) {
            const bool is_lower_bound = string_starts_with(key, "min") || key == "exclusiveMinimum";
            ours                      = is_lower_bound == (ours.get<double>() < value.get<double>()) ? value : ours;
        } else if ((key == "type" && ours.is_array()) || is_false(value)) {
            ours = value;
        } else if (is_one_of(key, { "anyOf", "oneOf", "enum", "const" }) || has_pattern(value)) {
            throw std::invalid_argument("a pattern cannot be obeyed where allOf or $ref gives two of " + key);
        }
    }
}

std::optional<common_json> dspark_schema_reader::without_false(const common_json & schema) {
    // Given both, llama.cpp would read items alone.
    if (is_false(member(schema, "items")) || (schema.contains("items") && member(schema, "prefixItems").is_array())) {
        common_json out = copy_of(schema);
        out.erase("items");
        out["maxItems"] = 0;  // a tuple has no use for it
        return out;
    }
    for (const char * key : { "properties", "anyOf", "oneOf" }) {
        const common_json & parts = member(schema, key);
        if ((!parts.is_object() && !parts.is_array()) || std::none_of(parts.begin(), parts.end(), is_false)) {
            continue;
        }
        common_json out = copy_of(schema), kept = parts.is_array() ? common_json::array() : common_json::object();
        for (auto part = parts.begin(); part != parts.end(); ++part) {
            if (!is_false(*part)) {
                parts.is_array() ? kept.push_back(*part) : kept.set({ part.key(), *part });
            }
        }
        out[key] = std::move(kept);
        return out;
    }
    return {};
}

// llama.cpp reads a reference, a union or allOf, and passes over whatever stands beside it.
std::optional<common_json> dspark_schema_reader::with_patterns_inside(const common_json & schema) {
    for (const char * key : { "not", "if", "then", "else", "contains", "dependentSchemas", "unevaluatedProperties" }) {
        if (has_pattern(member(schema, key))) {
            throw std::invalid_argument(std::string("a pattern under ") + key + " cannot be obeyed");
        }
    }
    bool must_merge = member(schema, "$ref").is_string() && has_pattern_beside(schema, "$ref");
    if (const common_json & parts = member(schema, "allOf"); parts.is_array()) {
        must_merge |= has_pattern(schema);
        for (const common_json & part : parts) {
            const common_json & reference = member(part, "$ref");
            must_merge |= parts.size() > 1 && reference.is_string() &&
                          member(resolve(reference.get<std::string>()), "pattern").is_string();
        }
    }
    if (must_merge) {
        common_json whole = common_json::object();
        merge(whole, schema, 0);
        return whole;
    }
    for (const char * key : { "oneOf", "anyOf" }) {
        if (member(schema, key).is_array() && has_pattern_beside(schema, key)) {
            common_json beside = copy_of(schema), alternatives = common_json::array();
            for (const char * other : { key, "$defs", "definitions" }) {
                beside.erase(other);
            }
            for (const common_json & alternative : schema.at(key)) {
                alternatives.push_back(both(alternative, copy_of(beside)));
            }
            return common_json::object({ { "anyOf", alternatives } });
        }
    }
    return {};
}

std::optional<common_json> dspark_schema_reader::with_matching_values(const common_json & schema) {
    const common_json & pattern = member(schema, "pattern");
    if (!pattern.is_string() || (!schema.contains("const") && !member(schema, "enum").is_array())) {
        return {};
    }
    const common_json values = schema.contains("const") ? common_json::array({ schema.at("const") }) : schema.at("enum");

    std::vector<std::string> texts;
    for (const common_json & value : values) {
        texts.push_back(value.is_string() ? value.get<std::string>() : "");
    }
    const auto  is_match = patterns.matches(pattern.get<std::string>(), texts);
    common_json kept     = common_json::array();
    for (size_t i = 0; i < values.size(); i++) {
        if (is_match[i] || !values.at(i).is_string()) {
            kept.push_back(values.at(i));
        }
    }
    if (kept.empty()) {
        throw std::invalid_argument("none of its values matches its pattern");
    }
    return common_json::object({ { "enum", kept } });
}

// An object gets either its listed properties, or names that match one pattern.
std::optional<common_json> dspark_schema_reader::with_plain_names(const common_json & schema) {
    const common_json & by_pattern = member(schema, "patternProperties");
    const common_json & listed     = member(schema, "properties");
    const bool          has_listed = listed.is_object() && !listed.empty();
    const bool          is_plain   = !by_pattern.is_object() || by_pattern.empty();
    if (is_plain && !(has_listed && is_map(schema))) {
        return {};
    }
    common_json out = copy_of(schema);
    out.erase("patternProperties");
    if (!has_listed) {
        if (by_pattern.size() > 1 || is_map(schema)) {
            throw std::invalid_argument("patternProperties can be obeyed with only one pattern for the names");
        }
        out["propertyNames"]        = common_json::object({ { "pattern", by_pattern.begin().key() } });
        out["additionalProperties"] = *by_pattern.begin();
        return out;
    }
    std::vector<std::string> names;
    for (const auto & entry : listed.items()) {
        names.push_back(entry.key());
    }
    for (auto entry = by_pattern.begin(); !is_plain && entry != by_pattern.end(); ++entry) {
        const auto is_match = patterns.matches(entry.key(), names);
        auto       property = out.at("properties").begin();
        for (size_t i = 0; i < names.size(); i++, ++property) {
            if (is_match[i]) {
                *property = both(copy_of(*property), copy_of(*entry));
            }
        }
    }
    out.erase("propertyNames");
    out["additionalProperties"] = false;
    return out;
}

std::optional<common_json> dspark_schema_reader::simplified(const common_json & schema, const std::string & path) try {
    budget.spend(64 + path.size());
    if (is_false(schema)) {
        throw std::invalid_argument("it is false, so no value fits it");
    }
    if (!schema.is_object()) {
        return schema.is_boolean() ? std::optional(common_json::object()) : std::nullopt;
    }
    // What llama.cpp is about to search and to copy.
    budget.spend(schema.size());
    for (const char * key : { "enum", "const", "required", "pattern", "$ref" }) {
        budget.spend(schema.contains(key) ? schema.at(key).dump().size() : 0);
    }
    if (const common_json & types = member(schema, "type"); types.is_array()) {
        budget.spend(types.size() * schema.dump().size());
    }
    for (const auto step : { &dspark_schema_reader::without_false, &dspark_schema_reader::with_patterns_inside,
                             &dspark_schema_reader::with_matching_values, &dspark_schema_reader::with_plain_names }) {
        if (auto simpler = (this->*step)(schema)) {
            return simpler;
        }
    }
    return {};
} catch (const std::invalid_argument & cause) {
    throw std::invalid_argument("JSON schema error at " + path + ": " + cause.what());
}

void dspark_schema_reader::spend_on_unions(const common_chat_schema & schema) {
    using node = common_chat_schema;

    budget.spend(schema.kind() == node::KIND_ENUM ? 1 + schema.as<common_chat_schema_enum>().values.size() / 16 : 1);
    if (open_unions.size() > COMMON_RECURSIVE_LIMIT || !open_unions.insert(&schema).second) {
        return;
    }
    if (schema.kind() == node::KIND_REF) {
        spend_on_unions(*schema.as<common_chat_schema_ref>().target);
    } else if (schema.kind() == node::KIND_ANY_OF || schema.kind() == node::KIND_ALL_OF) {
        for (const auto & child : schema.kind() == node::KIND_ANY_OF ? schema.as<common_chat_schema_any_of>().children :
                                                                       schema.as<common_chat_schema_all_of>().children) {
            spend_on_unions(*child);
        }
    }
    open_unions.erase(&schema);
}
