#include "document.h"

#include "common.h"
#include "dspark/pattern/regex-tree.h"
#include "formats.h"

#include <algorithm>
#include <cctype>

namespace dspark {

// What a keyword's value must be.
enum keyword_form : int {
    TYPES,
    VALUE,
    VALUES,
    NUMBER,
    STEP,
    COUNT,
    FLAG,
    PATTERN,
    FORMAT,
    NAMES,
    NAME_LISTS,
    REFERENCE,
    ONE,
    LIST,
    MAP
};

namespace {

constexpr size_t MAX_SUBSCHEMAS = 100'000;

struct keyword_rule {
    const char * name;
    keyword_form form;
    unsigned     applies_to;
};

// What a keyword has evaluated counts for those after it. One that applies to no type only serves another.
constexpr keyword_rule KEYWORDS[] = {
    { "type",                  TYPES,      TYPE_ANY    },
    { "const",                 VALUE,      TYPE_ANY    },
    { "enum",                  VALUES,     TYPE_ANY    },
    { "minimum",               NUMBER,     TYPE_NUMBER },
    { "maximum",               NUMBER,     TYPE_NUMBER },
    { "exclusiveMinimum",      NUMBER,     TYPE_NUMBER },
    { "exclusiveMaximum",      NUMBER,     TYPE_NUMBER },
    { "multipleOf",            STEP,       TYPE_NUMBER },
    { "minLength",             COUNT,      TYPE_STRING },
    { "maxLength",             COUNT,      TYPE_STRING },
    { "pattern",               PATTERN,    TYPE_STRING },
    { "format",                FORMAT,     TYPE_STRING },
    { "minItems",              COUNT,      TYPE_ARRAY  },
    { "maxItems",              COUNT,      TYPE_ARRAY  },
    { "uniqueItems",           FLAG,       TYPE_ARRAY  },
    { "prefixItems",           LIST,       TYPE_ARRAY  },
    { "items",                 ONE,        TYPE_ARRAY  },
    { "contains",              ONE,        TYPE_ARRAY  },
    { "minContains",           COUNT,      0           },
    { "maxContains",           COUNT,      0           },
    { "minProperties",         COUNT,      TYPE_OBJECT },
    { "maxProperties",         COUNT,      TYPE_OBJECT },
    { "required",              NAMES,      TYPE_OBJECT },
    { "dependentRequired",     NAME_LISTS, TYPE_OBJECT },
    { "propertyNames",         ONE,        TYPE_OBJECT },
    { "properties",            MAP,        TYPE_OBJECT },
    { "patternProperties",     MAP,        TYPE_OBJECT },
    { "additionalProperties",  ONE,        TYPE_OBJECT },
    { "dependentSchemas",      MAP,        TYPE_OBJECT },
    { "$ref",                  REFERENCE,  TYPE_ANY    },
    { "$dynamicRef",           REFERENCE,  TYPE_ANY    },
    { "allOf",                 LIST,       TYPE_ANY    },
    { "anyOf",                 LIST,       TYPE_ANY    },
    { "oneOf",                 LIST,       TYPE_ANY    },
    { "not",                   ONE,        TYPE_ANY    },
    { "if",                    ONE,        TYPE_ANY    },
    { "then",                  ONE,        0           },
    { "else",                  ONE,        0           },
    { "unevaluatedItems",      ONE,        TYPE_ARRAY  },
    { "unevaluatedProperties", ONE,        TYPE_OBJECT },
};

// What makes one keyword unusable, as opposed to the whole schema.
struct keyword_fault {
    std::string cause;
};

// The value that a schema gives a keyword, in today's spelling or in an earlier draft's.
const json * value_of(const json & given, const std::string & name) {
    const auto at = [&](const std::string & key) {
        return member(given, key).is_null() ? nullptr : &given.at(key);
    };
    if (name == "const") {
        return given.contains(name) ? &given.at(name) : nullptr;
    }
    if (member(given, "items").is_array() && (name == "prefixItems" || name == "items")) {
        return at(name == "items" ? "additionalItems" : "items");
    }
    for (const auto & [inclusive, exclusive] : {
             std::pair("minimum", "exclusiveMinimum"), { "maximum", "exclusiveMaximum" }
    }) {
        if ((name == inclusive || name == exclusive) && member(given, exclusive).is_boolean()) {
            return given.at(exclusive).get<bool>() == (name == exclusive) ? at(inclusive) : nullptr;
        }
    }
    if (at(name)) {
        return at(name);
    }
    return string_starts_with(name, "dependent") ? at("dependencies") : name == "$ref" ? at("$recursiveRef") : nullptr;
}

unsigned types_named(const json & names) {
    static const std::map<std::string, unsigned> known = {
        { "null",    TYPE_NULL    },
        { "boolean", TYPE_BOOLEAN },
        { "integer", TYPE_INTEGER },
        { "number",  TYPE_NUMBER  },
        { "string",  TYPE_STRING  },
        { "array",   TYPE_ARRAY   },
        { "object",  TYPE_OBJECT  },
    };
    unsigned types = 0;
    for (const json & name : names) {  // a lone name gives itself
        if (!name.is_string() || !known.count(name.get<std::string>())) {
            throw keyword_fault{ "has " + name.dump_safe().substr(0, 40) + ", which is no type of JSON" };
        }
        types |= known.at(name.get<std::string>());
    }
    return types;
}

bool are_names(const json & list) {
    return list.is_array() && std::all_of(list.begin(), list.end(), [](const json & name) { return name.is_string(); });
}

bool is_schema(const json & value) {
    return value.is_object() || value.is_boolean();
}

std::string absolute_uri(const std::string & base, std::string path) {
    if (path.empty()) {
        return base;
    }
    if (const size_t colon = path.find(':'); colon != path.npos && colon < path.find('/')) {
        return path;
    }
    const size_t host     = base.find("//");
    const size_t host_end = host == base.npos ? 0 : std::min(base.find('/', host + 2), base.size());
    if (path[0] == '/') {
        return base.substr(0, host_end) + path;
    }
    const auto parent = [&](const std::string & uri) {
        return uri.substr(0, uri.rfind('/') == uri.npos ? 0 : std::max(uri.rfind('/'), host_end));
    };
    std::string folder = parent(base);
    while (string_starts_with(path, "./") || string_starts_with(path, "../")) {
        folder = path[1] == '.' ? parent(folder) : folder;
        path.erase(0, path.find('/') + 1);
    }
    return folder + "/" + path;
}

std::string percent_decoded(const std::string & text) {
    std::string out;
    for (size_t at = 0; at < text.size(); at++) {
        const bool is_escape =
            text[at] == '%' && std::isxdigit(uint8_t(text[at + 1])) && std::isxdigit(uint8_t(text[at + 2]));
        out += is_escape ? char(std::stoi(text.substr(at + 1, 2), nullptr, 16)) : text[at];
        at += is_escape ? 2 : 0;
    }
    return out;
}

void expect(bool is_right, const char * wanted) {
    if (!is_right) {
        throw keyword_fault{ std::string("must be ") + wanted };
    }
}

void require_readable(const std::string & pattern) try {
    work_budget budget(100'000 + 100 * pattern.size(), "it is too large");
    regex_tree::parse(pattern, budget);
} catch (const std::invalid_argument & cause) {
    throw keyword_fault{ json(pattern.substr(0, 200)).dump_safe() + " cannot be obeyed: " + cause.what() };
}

}  // namespace

const keyword * schema::find(std::string_view name) const {
    const auto found =
        std::find_if(keywords.begin(), keywords.end(), [&](const keyword & k) { return k.name == name; });
    return found == keywords.end() ? nullptr : &*found;
}

document::document(json given) : source(std::move(given)), n_bytes(source.dump_safe().size()), budget(new_budget()) {
    read(source, &resources.emplace("", resource{ "", &source }).first->second, 0);
    for (size_t i = 0; i < nodes.size(); i++) {  // a reference can add more
        auto & keywords = nodes[i].keywords;
        for (auto next = keywords.begin(); next != keywords.end();) {
            try {
                if (next->name[0] == '$') {
                    resolve(*next, *nodes[i].home);
                }
                ++next;
            } catch (const keyword_fault & fault) {
                nodes[i].fault = "`" + next->name + "` " + fault.cause;
                next           = keywords.erase(next);
            }
        }
    }
}

work_budget document::new_budget() const {
    return { std::min<size_t>(65536 + 128 * n_bytes, 32 << 20),
             "The schema is too large once its references and unions are written out." };
}

const schema & document::read(const json & given, resource * home, int depth) {
    if (const auto known = by_source.find(&given); known != by_source.end()) {
        return *known->second;
    }
    if (depth > COMMON_RECURSIVE_LIMIT || nodes.size() == MAX_SUBSCHEMAS) {
        throw std::invalid_argument("The schema is nested more than 128 levels deep, or has more than 100,000 parts.");
    }
    schema & node     = nodes.emplace_back(schema{ home, given.is_boolean() && !given.get<bool>() });
    by_source[&given] = &node;
    if (!given.is_object()) {
        node.fault = given.is_boolean() ? "" : given.dump_safe().substr(0, 40) + " stands where a schema must";
        return node;
    }
    node.home = home = read_names(given, node, home);

    for (const keyword_rule & rule : KEYWORDS) {
        keyword next = { rule.name, value_of(given, rule.name), rule.applies_to };
        try {
            if (next.value) {
                read_keyword(next, rule.form, home, depth + 1);
                if (rule.form == TYPES && member(given, "nullable") == true) {  // OpenAPI's
                    next.types |= TYPE_NULL;
                }
                node.keywords.push_back(std::move(next));
            }
        } catch (const keyword_fault & fault) {
            node.fault = "`" + next.name + "` " + fault.cause;
        }
    }
    for (const char * definitions : { "$defs", "definitions" }) {  // for the names in them
        for (const json & definition : member(given, definitions)) {
            read(definition, home, depth + 1);
        }
    }
    return node;
}

// Returns the resource that the schema belongs to.
resource * document::read_names(const json & given, const schema & node, resource * home) {
    if (const json & id = member(given, "$id"); id.is_string()) {
        const std::string text = id.get<std::string>();
        const size_t      hash = text.find('#');
        const std::string uri  = absolute_uri(home->uri, text.substr(0, hash));
        budget.spend(uri.size());
        home = &resources.emplace(uri, resource{ uri, &given }).first->second;
        if (hash != text.npos) {
            home->anchors[text.substr(hash + 1)] = &node;
        }
    }
    if (const json & name = member(given, "$anchor"); name.is_string()) {
        home->anchors[name.get<std::string>()] = &node;
    }
    if (const json & name = member(given, "$dynamicAnchor"); name.is_string()) {
        home->anchors[name.get<std::string>()] = home->dynamic_anchors[name.get<std::string>()] = &node;
    }
    return home;
}

void document::read_keyword(keyword & next, keyword_form form, resource * home, int depth) {
    const json & value = *next.value;
    switch (form) {
        case TYPES:
            next.types = types_named(value);
            return;
        case VALUE:
            next.allowed = { canonical(value) };
            return;
        case VALUES:
            expect(value.is_array(), "a list");
            for (const json & item : value) {
                next.allowed.insert(canonical(item));
            }
            return;
        case NUMBER:
            return expect(value.is_number(), "a number");
        case STEP:
            return expect(value.is_number() && next.number() > 0, "a number above 0");
        case COUNT:
            return expect(type_of(value) == TYPE_INTEGER && next.number() >= 0, "a whole number, 0 or more");
        case FLAG:
            return expect(value.is_boolean(), "true or false");
        case PATTERN:
            expect(value.is_string(), "a string");
            return require_readable(next.text = value.get<std::string>());
        case FORMAT:
            expect(value.is_string(), "a string");
            next.text       = format_pattern(value.get<std::string>());
            next.applies_to = next.text.empty() ? 0 : next.applies_to;
            return;
        case NAMES:
            return expect(are_names(value), "a list of names");
        case NAME_LISTS:  // `dependencies` has these beside schemas
            return expect(value.is_object() && std::all_of(value.begin(), value.end(),
                                                           [](const json & v) { return are_names(v) || is_schema(v); }),
                          "an object that holds lists of names");
        case REFERENCE:
            return expect(value.is_string(), "a string");
        case ONE:
            expect(is_schema(value), "a schema");
            next.parts = {
                { "", &read(value, home, depth) }
            };
            return;
        case LIST:
            expect(value.is_array() && (!value.empty() || next.name == "prefixItems"), "a list of schemas");
            for (const json & item : value) {
                next.parts.emplace_back("", &read(item, home, depth));
            }
            return;
        case MAP:
            expect(value.is_object(), "an object that holds schemas");
            for (const auto & [name, item] : value.items()) {
                if (next.name == "patternProperties") {
                    require_readable(name);
                }
                if (next.name != "dependentSchemas" || !item.is_array()) {
                    next.by_name.insert(next.parts.emplace_back(name, &read(item, home, depth)));
                }
            }
    }
}

const json * document::pointed_to(const json & start, const std::string & pointer) {
    const json * at    = &start;
    const auto   steps = string_split(pointer, "/");
    for (size_t i = 1; at && i < steps.size(); i++) {
        std::string step = steps[i];
        string_replace_all(step, "~1", "/");
        string_replace_all(step, "~0", "~");
        budget.spend(1 + at->size() / 8);
        if (at->is_array()) {
            const bool is_index = !step.empty() && step.size() < 9 && step.find_first_not_of("0123456789") == step.npos;
            at = is_index && std::stoul(step) < at->size() ? &at->at(size_t(std::stoul(step))) : nullptr;
        } else {
            at = at->is_object() && at->contains(step) ? &at->at(step) : nullptr;
        }
    }
    return at;
}

void document::resolve(keyword & reference, const resource & home) {
    const std::string text     = reference.value->get<std::string>();
    const size_t      hash     = std::min(text.find('#'), text.size());
    const std::string fragment = percent_decoded(text.substr(std::min(hash + 1, text.size())));
    const std::string shown    = json(text.substr(0, 200)).dump_safe();

    budget.spend(home.uri.size() / 8);
    const auto found = resources.find(absolute_uri(home.uri, text.substr(0, hash)));
    if (found == resources.end()) {
        throw keyword_fault{ shown + " is in another document, which this server does not fetch. Put it under $defs" };
    }
    resource &     there  = found->second;
    const schema * target = nullptr;
    if (fragment.empty() || fragment[0] == '/') {
        const json * given = pointed_to(*there.root, fragment);
        target             = given ? &read(*given, &there, 0) : nullptr;
    } else if (there.anchors.count(fragment)) {
        target = there.anchors.at(fragment);
    }
    if (!target) {
        throw keyword_fault{ shown + " names nothing in the schema" };
    }
    reference.parts = {
        { "", target }
    };
    reference.text = reference.name == "$dynamicRef" && there.dynamic_anchors.count(fragment) ? fragment : "";
}

void document::require_whole() const {
    std::vector<const schema *> pending = { &root() };
    for (const auto & entry : resources) {
        for (const auto & anchor : entry.second.dynamic_anchors) {
            pending.push_back(anchor.second);
        }
    }
    for (std::unordered_set<const schema *> seen; !pending.empty();) {
        const schema * node = pending.back();
        pending.pop_back();
        if (!node->fault.empty()) {
            throw std::invalid_argument("In the schema, " + node->fault + ".");
        }
        if (seen.insert(node).second) {
            for (const keyword & next : node->keywords) {
                for (const auto & part : next.parts) {
                    pending.push_back(part.second);
                }
            }
        }
    }
}

}  // namespace dspark
