#include "dspark-minicpm5.h"

#include "dspark-pattern.h"

#include <optional>

namespace {

using builder = common_chat_peg_builder;
using schema  = common_chat_schema;

constexpr const char * CALL  = "<function name=\"";
constexpr const char * CDATA = "<![CDATA[";

common_peg_parser text_value(builder & p) {
    const auto close = p.tool_arg_close(p.literal("</param>"));
    return (p.literal(CDATA) + p.tool_arg_string_value(p.until("]]></param>")) + p.literal("]]>") + close) |
           (p.negate(p.literal(CDATA)) + p.tool_arg_string_value(p.until("</param>")) + close);
}

// Atomic, since a stream cannot take back the start of a literal that turns out to be text.
common_peg_parser literal_or_text(builder & p, const common_peg_parser & literal) {
    const auto value = p.space() + p.tool_arg_json_value(literal) + p.space();
    return p.atomic(((p.literal(CDATA) + value + p.literal("]]>")) | value) + p.tool_arg_close(p.literal("</param>"))) |
           text_value(p);
}

common_peg_parser any_value(builder & p) {
    return literal_or_text(p, p.json() | p.python_value());
}

// Where text is allowed, "123" is a number only if numbers are allowed too.
common_peg_parser value_of(builder & p, const schema & parameter) {
    const auto types = parameter.value_types();
    if (!parameter.may_be_string()) {
        return any_value(p);
    }
    auto literal = p.choice();
    for (const auto & [type, parser] : {
             std::pair{ schema::TYPE_NULL,    p.json_null() | p.python_null()   },
             std::pair{ schema::TYPE_BOOLEAN, p.json_bool() | p.python_bool()   },
             std::pair{ schema::TYPE_NUMBER,  p.json_number()                   },
             std::pair{ schema::TYPE_INTEGER, p.json_number()                   },
             std::pair{ schema::TYPE_ARRAY,   p.json_array() | p.python_array() },
             std::pair{ schema::TYPE_OBJECT,  p.json_object() | p.python_dict() }
    }) {
        if (types.has(type)) {
            literal |= parser;
        }
    }
    return types.is_only(schema::TYPE_STRING) ? text_value(p) : literal_or_text(p, literal);
}

common_peg_parser any_name(builder & p) {
    return p.chars("[^\"<>]");
}

common_peg_parser parameter(builder & p, const common_peg_parser & name, const common_peg_parser & value) {
    return p.tool_arg(p.tool_arg_open(p.literal("<param name=\"") + p.tool_arg_name(name) + p.literal("\">")) + value);
}

common_peg_parser call(builder & p, const common_peg_parser & name, std::vector<common_peg_parser> parameters) {
    parameters.push_back(parameter(p, any_name(p), any_value(p)));
    return p.tool(p.tool_open(p.literal(CALL) + p.tool_name(name) + p.literal("\">")) + p.space() +
                  p.zero_or_more(p.choice(parameters) + p.space()) + p.until("</function>") +
                  p.tool_close(p.literal("</function>")));
}

bool is_closed(const json & function) {
    const json & parameters = function.at("parameters");
    return parameters.contains("additionalProperties") && parameters.at("additionalProperties") == false;
}

// The text that a string's pattern allows, alone or in a union. Nothing without a pattern.
std::optional<common_peg_parser> patterned_text(builder & p, const schema & parameter, const common_peg_parser & any_text, int depth = 0) {
    if (parameter.kind() == schema::KIND_REF && depth < 8) {
        return patterned_text(p, *parameter.as<common_chat_schema_ref>().target, any_text, depth + 1);
    }
    if (parameter.kind() == schema::KIND_ANY_OF) {
        std::vector<common_peg_parser> choices;
        bool                           has_pattern = false;
        for (const auto & child : parameter.as<common_chat_schema_any_of>().children) {
            const auto text = patterned_text(p, *child, any_text, depth);
            has_pattern |= text.has_value();
            choices.push_back(text ? *text : child->kind() == schema::KIND_NULL ? p.literal("null</param>") : any_text);
        }
        return has_pattern ? std::optional(p.choice(choices)) : std::nullopt;
    }
    if (parameter.kind() != schema::KIND_STRING || parameter.as<common_chat_schema_string>().pattern.empty()) {
        return {};
    }
    const auto & given = parameter.as<common_chat_schema_string>();
    auto         bare  = std::make_unique<dspark_bare_string>();
    bare->pattern      = given.pattern;
    bare->min_length   = given.min_length;
    bare->max_length   = given.max_length;
    bare->guard        = R"(^(?!<!\[)(?![^]*</p))";  // neither CDATA nor the closing tag
    auto document      = std::make_shared<common_chat_schema_document>();
    document->root     = std::move(bare);
    return p.schema(p.eps(), "text", document, *document->root) + p.literal("</param>");
}

}  // namespace

common_peg_parser dspark_minicpm5_arguments(builder &                              p,
                                            size_t                                 tool_index,
                                            const json &                           function,
                                            const std::vector<common_peg_parser> & rules) {
    std::vector<common_peg_parser> required, optional;
    const bool                     is_strict = is_closed(function);
    foreach_parameter(function, [&](size_t index, const common_chat_schema_property & property, const auto &) {
        (is_strict && property.required ? required : optional).push_back(rules.at(index));
    });
    const auto others = optional.empty() ? p.eps() :
                                           p.rule("tool-" + std::to_string(tool_index) + "-optional",
                                                  p.zero_or_more(p.choice(optional) + p.space()));

    std::vector<common_peg_parser> steps = { others };
    for (const common_peg_parser & rule : required) {
        steps.push_back(rule + p.space() + others);
    }
    return p.sequence(steps);
}

common_peg_parser dspark_minicpm5_text(builder &                 p,
                                       const json &              function,
                                       const schema &            parameter,
                                       const common_peg_parser & any_text) {
    if (const auto text = patterned_text(p, parameter, any_text)) {
        return *text;
    }
    if (!is_closed(function) || parameter.kind() != schema::KIND_ENUM) {
        return any_text;
    }
    std::vector<common_peg_parser> values;
    for (const json & value : parameter.as<common_chat_schema_enum>().values) {
        const std::string text = value.is_string() ? value.get<std::string>() : value.dump();
        values.push_back(
            p.literal((text.find_first_of("<&\n") == std::string::npos ? text : CDATA + text + "]]>") + "</param>"));
    }
    return p.choice(values);
}

common_peg_arena dspark_minicpm5_parser(const autoparser::generation_params & inputs) {
    return build_chat_peg_parser([&](builder & p) {
        std::vector<common_peg_parser> calls;
        foreach_function(inputs.tools, [&](size_t, const json & tool) {
            const json &                   function = tool.at("function");
            std::vector<common_peg_parser> parameters;
            foreach_parameter(function, [&](size_t, const common_chat_schema_property & property, const auto &) {
                parameters.push_back(parameter(p, p.literal(property.name), value_of(p, *property.schema)));
            });
            calls.push_back(call(p, p.literal(function.at("name").get<std::string>()), parameters));
        });
        calls.push_back(call(p, any_name(p), {}));

        auto reasoning = p.eps();
        if (inputs.reasoning_format != COMMON_REASONING_FORMAT_NONE) {
            reasoning = p.optional(("<think>" << p.reasoning(p.until("</think>")) << "</think>") + p.space());
        }
        const auto text = p.content(p.until(CALL));
        auto       body = text + p.zero_or_more(p.choice(calls) + p.space() + text) + p.content(p.rest());
        if (!inputs.json_schema.empty()) {  // an answer in JSON holds no call, whatever its strings say
            body = (p.negate(p.literal("<")) + p.content(p.rest())) | body;
        }
        return p.literal("<|im_start|>assistant\n") + reasoning + body + p.end();
    });
}
