#include "dspark/schema/grammar.h"
#include "minicpm5-format.h"

namespace dspark::minicpm5 {

namespace {

// Conditions on a text.
std::string lacking(const std::string & pattern) {
    return "^(?![^]*" + pattern + ")";
}

std::string ending_at_first(const std::string & pattern) {
    return lacking(pattern + "[^]") + "[^]*" + pattern + "$";
}

class call_grammar {
  public:
    explicit call_grammar(const reply_rules & asked) : asked(asked) {}

    std::string written() {
        const std::string call_start = std::string("(^|[^") + CODE_MARK + "])" + regex_escaped(CALL);
        const std::string think_end  = regex_escaped(THINK_END);

        // First, while the writer is sure to have room for them.
        const std::string prose        = text_with({ lacking(call_start) });
        const std::string up_to_call   = text_with({ ending_at_first(call_start) });
        const std::string thinking     = text_with({ ending_at_first(think_end) });
        const std::string open_thought = text_with({ ending_at_first(call_start), lacking(think_end) });
        any_name                       = text_with({ ANY_NAME });
        any_text = rules.add(text_with({ NOT_CDATA, ending_at_first(regex_escaped(PARAM_END)) }) + " | " +
                             gbnf_literal(CDATA) + " " + text_with({ ending_at_first(regex_escaped(CDATA_END)) }));

        std::vector<std::string> calls;
        for (const offered_tool & tool : asked.tools) {
            calls.push_back(gbnf_literal(tool.name + NAME_END) + " " + space + " " + arguments(tool));
        }
        const std::string call = rules.add(rules.add_any_of(calls) + " " + gbnf_literal(CALL_END) + " " + space);
        rules.define("tool-call",
                     call + " " + repeated(gbnf_literal(CALL) + " " + call, 0, asked.may_call_many ? -1 : 0));

        if (asked.is_free_text()) {
            rules.define("root", prose + " | " + up_to_call + " tool-call");
            return rules.text;
        }
        // A call that is required comes at once, or the model could talk for ever instead.
        std::string answer = (asked.must_call && asked.is_continued ? up_to_call : gbnf_literal(CALL)) + " tool-call";
        if (!asked.must_call) {
            writer.spell_as(grammar_writer::JSON_ONLY);
            answer += " | " + writer.value(*asked.format->root);
        }
        const std::string think = gbnf_literal(THINK) + " ";
        rules.define("root", gbnf_literal(TURN) + " ((" + think + thinking + " " + space + ")? (" + answer + ") | " +
                                 think + open_thought + " tool-call)");
        return rules.text;
    }

  private:
    static constexpr const char * ANY_NAME  = R"(^[^"<>\n]*$)";
    static constexpr const char * NOT_CDATA = R"(^(?!<!\[CDATA\[))";

    std::string text_with(std::vector<std::string> conditions) {
        return writer.bare_text({ "", std::move(conditions) }).value();
    }

    // Up to the end of its parameter.
    std::string text_value(const text_rules & given, bool is_strict) {
        if (is_strict ? given.is_any() : given.pattern.empty()) {
            return any_text;
        }
        // What is barred is the start of the closer, or the model could begin one that it may not finish.
        text_rules plain = given, wrapped = given;
        plain.conditions.push_back(R"(^(?!<!\[)(?![^]*</p))");
        wrapped.conditions.push_back(R"(^(?![^]*\]\]></p))");

        std::vector<std::string> alternatives;
        if (const auto text = writer.bare_text(plain)) {
            alternatives.push_back(*text + " " + gbnf_literal(PARAM_END));
        }
        if (const auto text = writer.bare_text(wrapped)) {
            alternatives.push_back(gbnf_literal(CDATA) + " " + *text + " " + gbnf_literal(CDATA_END));
        }
        return alternatives.empty() ? any_text : rules.add_any_of(alternatives);
    }

    std::string listed_text(const std::string & text) {
        const bool is_plain = text.find(PARAM_END) == text.npos && !string_starts_with(text, CDATA);
        return gbnf_literal(CDATA + text + CDATA_END) + (is_plain ? " | " + gbnf_literal(text + PARAM_END) : "");
    }

    // Up to the end of its parameter. Models write None for a parameter that they mean to leave out.
    std::string value(const choice & given, bool is_strict, bool is_required) {
        std::string & name = values[{ &given, is_strict, is_required }];
        if (!name.empty()) {
            return name;
        }
        std::vector<std::string> texts, literals(!is_strict && !is_required, writer.constant(json()));
        for (const json & listed : given.constants) {
            if (!writer.has_room()) {
                return any_text;
            }
            listed.is_string() ? texts.push_back(is_strict ? listed_text(listed.get<std::string>()) : any_text) :
                                 literals.push_back(writer.constant(listed));
        }
        for (const shape & next : given.shapes) {
            next.type == TYPE_STRING ? texts.push_back(text_value(next.text, is_strict)) :
                                       literals.push_back(writer.value(next));
        }
        // Where only text is allowed, None would be read as text.
        if (given.types != TYPE_STRING) {
            const std::string literal = rules.add_any_of(literals);
            texts.push_back(literal + " " + gbnf_literal(PARAM_END));
            texts.insert(texts.end(), !(given.types & TYPE_STRING),
                         gbnf_literal(CDATA) + " " + literal + " " + gbnf_literal(CDATA_END));
        }
        texts.erase(std::unique(texts.begin(), texts.end()), texts.end());
        return name = rules.add_any_of(texts);
    }

    std::string other_name(const shape & object, text_rules given) {
        if (given.is_any()) {
            return writer.unlisted_name(object, R"("<>\n)");
        }
        given.conditions.push_back(ANY_NAME);
        return writer.bare_text(given).value_or(any_name);
    }

    std::string parameters(const shape & object, bool is_strict) {
        const auto parameter = [&](const std::string & name, const choice & held, bool is_required) {
            return rules.add(gbnf_literal(PARAM) + " " + name + " " + gbnf_literal(NAME_END) + " " +
                             value(held, is_strict, is_required) + " " + space);
        };
        std::vector<std::string> required, optional;
        for (const property & listed : object.properties) {
            (is_strict && listed.is_required ? required : optional)
                .push_back(parameter(gbnf_literal(listed.name), *listed.value, listed.is_required));
        }
        for (const other_members & others : object.others) {
            if (!is_strict || !others.is_unasked) {
                optional.push_back(parameter(other_name(object, others.name), *others.value, true));
            }
        }
        return writer.any_order(required, optional, "");
    }

    std::string arguments(const offered_tool & tool) {
        std::vector<std::string> alternatives;
        for (const shape & next : tool.parameters->root->shapes) {
            if (next.type == TYPE_OBJECT && writer.has_room()) {
                alternatives.push_back(parameters(next, tool.is_strict || next.is_closed));
            }
        }
        if (alternatives.empty() || !writer.has_room()) {
            return "(" + gbnf_literal(PARAM) + " " + any_name + " " + gbnf_literal(NAME_END) + " " + any_text + " " +
                   space + ")*";
        }
        return rules.add_any_of(alternatives);
    }

    const reply_rules & asked;
    grammar_writer      writer{ grammar_writer::JSON_OR_PYTHON, /* is_strict = */ false };
    rule_list &         rules = writer.rules;
    const std::string & space = writer.space;
    std::string         any_name, any_text;

    std::map<std::tuple<const choice *, bool, bool>, std::string> values;
};

}  // namespace

std::string reply_grammar(const reply_rules & asked) {
    return call_grammar(asked).written();
}

}  // namespace dspark::minicpm5
