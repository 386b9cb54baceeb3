#include "grammar.h"

#include "common.h"
#include "python-literal.h"
#include "unicode.h"

#include <algorithm>

namespace dspark {

namespace {

// Together, these keep a grammar within the 2 million symbols that its reader takes.
constexpr size_t MAX_GRAMMAR_BYTES = 4 << 20, MAX_CONSTANT_BYTES = 1'000'000;

// A grammar remembers which members or items have been written by having a rule for each set of them.
constexpr size_t MAX_REMEMBERED = 8;

// A pattern needs states for each length, so formats leave longer lengths to the validator.
constexpr int MAX_FORMAT_LENGTH = 300;

// As the inside of a class.
std::string barred_in(char quote) {
    return string_format(R"(\x%02x\\\x00-\x1f)", quote);
}

std::string escape_in(string_quoting quoting) {
    const std::string hex    = "[0-9a-fA-F]";
    const std::string pair   = "[dD] [89abAB] " + hex + R"({2} "\\u" [dD] [c-fC-F] )" + hex + "{2}";
    const std::string whole  = "([0-9a-cA-CeEfF] " + hex + " | [dD] [0-7]) " + hex + "{2}";  // no half of a pair
    const std::string python = R"( | "'" | "x" )" + hex + R"({2} | "U00" ("0" )" + hex + R"( | "10") )" + hex + "{4}";
    return R"("\\" (["\\/bfnrt] | "u" ()" + whole + " | " + pair + ")" + (quoting.is_python ? python : "") + ")";
}

std::string character_in(string_quoting quoting) {
    return "[^" + barred_in(quoting.quote) + "] | " + escape_in(quoting);
}

// Each rule stands for a start that some of the names share.
std::string none_of(const std::vector<std::string_view> & names, const std::string & barred, rule_list & rules) {
    std::map<uint32_t, std::vector<std::string_view>> by_first;
    bool                                              is_name = false;
    for (const std::string_view name : names) {
        const utf8_parse_result first = common_parse_utf8_codepoint(name, 0);
        is_name |= name.empty();
        if (first.status == utf8_parse_result::SUCCESS && first.codepoint >= ' ' &&
            name.find_first_of("\"'\\<>") != 0) {
            by_first[first.codepoint].push_back(name.substr(first.bytes_consumed));
        }
    }
    std::vector<std::string> alternatives(!is_name, R"("")");
    std::string              firsts;
    for (const auto & [first, rests] : by_first) {
        const std::string letter = string_format(first < 0x80 ? R"(\x%02x)" : R"(\U%08x)", first);
        alternatives.push_back("[" + letter + "] " + none_of(rests, barred, rules));
        firsts += letter;
    }
    alternatives.push_back("[^" + firsts + barred + "] " + rules.add("[^" + barred + "]*"));
    return rules.add_any_of(alternatives);
}

int fewer(int count, int by) {
    return count < 0 ? count : std::max(count - by, 0);
}

}  // namespace

grammar_writer::grammar_writer(notation spelt_as, bool is_strict) :
    space(rules.add(R"("" | " " | "\n"{1,2} [ \t]{0,20})")),
    is_python(spelt_as == JSON_OR_PYTHON),
    is_strict(is_strict),
    comma(rules.add(R"("," )" + space)) {}

void grammar_writer::spell_as(notation spelt_as) {
    is_python = spelt_as == JSON_OR_PYTHON;
    names.clear();
}

bool grammar_writer::has_room() {
    const bool is_full = rules.text.size() > MAX_GRAMMAR_BYTES || n_constant_bytes > MAX_CONSTANT_BYTES;
    if (is_full && is_strict) {
        throw std::invalid_argument(
            "The schemas make a grammar of more than 4 MiB, or list 1 MB of names and values. Use fewer or smaller "
            "ones.");
    }
    return !is_full;
}

std::string grammar_writer::anything() {
    any_schema = any_schema ? any_schema : shaped_schema::usable(json::object());
    return value(*any_schema->root);
}

// Choices wait in a list, since references can nest them deeper than the stack.
std::string grammar_writer::value(const choice & given) {
    std::string & name = names[given.is_anything() ? nullptr : &given];
    if (name.empty()) {
        name = rules.new_name();
        unwritten.emplace_back(name, &given);
        for (const bool is_outermost = unwritten.size() == 1; is_outermost && !unwritten.empty();
             unwritten.pop_front()) {
            rules.define(unwritten.front().first, alternatives_of(*unwritten.front().second));
        }
    }
    return name;
}

std::string grammar_writer::alternatives_of(const choice & given) {
    std::vector<std::string> alternatives;
    for (size_t i = 0; i < given.constants.size() + given.shapes.size(); i++) {
        if (!given.is_anything() && !has_room()) {
            return anything();
        }
        alternatives.push_back(i < given.shapes.size() ? value(given.shapes[i]) :
                                                         constant(given.constants[i - given.shapes.size()]));
    }
    return alternatives.empty() ? rule_list::NOTHING : string_join(alternatives, " | ");
}

std::string grammar_writer::value(const shape & given) {
    return given.type == TYPE_OBJECT ? rules.add(R"("{" )" + space + " " + object(given) + R"( "}")") :
           given.type == TYPE_ARRAY  ? rules.add(R"("[" )" + space + " " + array(given) + R"( "]")") :
           given.type == TYPE_STRING ? text(given.text) :
                                       number(given.number);
}

std::string grammar_writer::constant(const json & given) {
    if (!given.is_object() && !given.is_array()) {
        const std::string as_json = given.dump_safe(), as_python = is_python ? python_scalar(given) : as_json;
        n_constant_bytes += as_json.size() + (as_json == as_python ? 0 : as_python.size());
        return as_json == as_python ? gbnf_literal(as_json) :
                                      "(" + gbnf_literal(as_json) + " | " + gbnf_literal(as_python) + ")";
    }
    std::vector<std::string> parts;
    for (auto item = given.begin(); item != given.end(); ++item) {
        parts.push_back((given.is_object() ? constant(json(item.key())) + R"( ":" )" + space + " " : "") +
                        constant(*item));
    }
    const std::string inside = " " + space + " " + string_join(parts, " " + comma + " ") + " " + space + " ";
    return rules.add(given.is_object() ? R"("{")" + inside + R"("}")" : R"("[")" + inside + R"("]")");
}

std::string grammar_writer::any_of(const std::vector<json> & constants) {
    std::vector<std::string> alternatives;
    for (const json & listed : constants) {
        alternatives.push_back(constant(listed));
    }
    return rules.add_any_of(alternatives);
}

std::string grammar_writer::number(const number_rules & given) try {
    return number_rule(given, is_python, rules, number_budget);
} catch (const std::invalid_argument &) {
    if (is_strict) {
        throw;
    }
    return number_rule({ {}, {}, {}, given.is_integer }, is_python, rules, number_budget);
}

std::optional<std::string> grammar_writer::patterned(text_rules given, string_quoting quoting) try {
    if (!given.conditions.empty()) {
        given.min_length = std::min(given.min_length, MAX_FORMAT_LENGTH);
        given.max_length = given.max_length > MAX_FORMAT_LENGTH ? -1 : given.max_length;
    }
    return has_room() ? std::optional(patterns.rule(given, quoting, rules.text)) : std::nullopt;
} catch (const std::invalid_argument &) {
    if (is_strict) {
        throw;
    }
    return {};
}

std::optional<std::string> grammar_writer::bare_text(const text_rules & given) {
    return patterned(given, {});
}

std::string grammar_writer::text(const text_rules & given) {
    std::vector<std::string> alternatives;
    for (const char quote : quotes()) {
        const string_quoting quoting = { quote, is_python };
        const std::string    mark    = gbnf_literal({ quote });
        const std::string    plain   = repeated(rules.add(character_in(quoting)), given.min_length, given.max_length);
        const auto           exact   = given.has_patterns() ? patterned(given, quoting) : std::nullopt;
        alternatives.push_back(exact.value_or(mark + " " + plain + " " + mark));
    }
    return rules.add_any_of(alternatives);
}

// From the last item to the first, each rule holds what may follow.
std::string grammar_writer::array(const shape & given) {
    const choice & others = *given.other_items;
    if (given.is_unique && given.first_items.empty() && others.shapes.empty() &&
        others.constants.size() <= MAX_REMEMBERED) {
        return distinct_items(given);
    }
    const int   n_first = given.first_items.size();
    const int   least = fewer(given.least, n_first), most = fewer(given.most, n_first);
    std::string rest = R"("")";
    if (most != 0) {
        const std::string item = value(others);
        rest =
            (n_first ? comma + " " : "") + item + " " + repeated(comma + " " + item, fewer(least, 1), fewer(most, 1));
        rest = rules.add(rest + (least == 0 ? R"( | "")" : ""));
    }
    for (int i = n_first; i-- > 0;) {
        rest = rules.add((i ? comma + " " : "") + value(*given.first_items[i]) + " " + rest +
                         (i >= given.least ? R"( | "")" : ""));
    }
    return rest + " " + space;
}

// A set of a few listed values. Each rule stands for those that have been written.
std::string grammar_writer::distinct_items(const shape & given) {
    const std::vector<json> & values = given.other_items->constants;
    std::vector<std::string>  after(size_t(1) << values.size());
    for (size_t written = after.size(); written-- > 0;) {
        int n_written = 0;
        for (size_t i = 0; i < values.size(); i++) {
            n_written += written >> i & 1;
        }
        std::vector<std::string> alternatives(n_written >= std::min<int>(given.least, values.size()), space);
        for (size_t i = 0; i < values.size() && n_written != given.most; i++) {
            if (!(written >> i & 1)) {
                alternatives.push_back((written ? comma + " " : "") + constant(values[i]) + " " +
                                       after[written | 1 << i]);
            }
        }
        after[written] = rules.add_any_of(alternatives);
    }
    return after[0];
}

std::string grammar_writer::unlisted_name(const shape & object, const std::string & barred) {
    constexpr size_t MOST_NAMES = 200, LONGEST_NAME = 64;  // beyond these, the validator tells listed names from others

    std::vector<std::string_view> listed;
    for (const property & next : object.properties) {
        if (listed.size() < MOST_NAMES && next.name.size() <= LONGEST_NAME) {
            listed.push_back(next.name);
        }
    }
    return none_of(listed, barred, rules);
}

std::string grammar_writer::other_name(const shape & object, const text_rules & given) {
    if (object.properties.empty() || !given.is_any()) {
        return text(given);
    }
    std::vector<std::string> alternatives;
    for (const char quote : quotes()) {
        const std::string mark    = gbnf_literal({ quote });
        const std::string escaped = "[^" + barred_in(quote) + "]* " + escape_in({ quote, is_python }) + " " +
                                    rules.add(character_in({ quote, is_python })) + "*";
        alternatives.push_back(mark + " (" + unlisted_name(object, barred_in(quote)) + " | " + escaped + ") " + mark);
    }
    return rules.add_any_of(alternatives);
}

// The required members and then the optional ones, as they are listed. `more` holds any others, each after a comma.
std::string grammar_writer::in_order(const std::vector<std::string> & required,
                                     const std::vector<std::string> & optional,
                                     const std::string &              more) {
    std::vector<std::string> firsts;
    std::string              rest = more;
    for (auto next = optional.rbegin(); next != optional.rend(); ++next) {
        firsts.push_back(*next + " " + rest);
        rest = rules.add("(" + comma + " " + *next + ")? " + rest);
    }
    return required.empty() ? rules.add_any_of(firsts) : string_join(required, " " + comma + " ") + " " + rest;
}

std::string grammar_writer::any_order(const std::vector<std::string> & required,
                                      const std::vector<std::string> & optional,
                                      const std::string &              separator) {
    const std::string free   = rules.add_any_of(optional);
    const std::string before = optional.empty() ? "" : "(" + free + " " + separator + ")* ";
    const std::string last   = optional.empty() ? R"("")" : "(" + separator + " " + free + ")*";
    if (required.empty()) {
        return rules.add(optional.empty() ? last : "(" + free + " " + last + ")?");
    }
    if (required.size() > MAX_REMEMBERED) {
        return rules.add(before + string_join(required, " " + separator + " " + before) + " " + last);
    }
    std::vector<std::string> with_missing(size_t(1) << required.size());
    for (size_t missing = 1; missing < with_missing.size(); missing++) {
        std::vector<std::string> alternatives;
        for (size_t i = 0; i < required.size(); i++) {
            if (const size_t left = missing & ~(size_t(1) << i); left != missing) {
                alternatives.push_back(required[i] + " " + (left ? separator + " " + with_missing[left] : last));
            }
        }
        with_missing[missing] = rules.add(before + "(" + string_join(alternatives, " | ") + ")");
    }
    return with_missing.back();
}

std::string grammar_writer::object(const shape & given) {
    const auto entry = [&](const std::string & name, const choice & held) {
        return rules.add(name + " " + space + R"( ":" )" + space + " " + value(held));
    };
    std::vector<std::string> required, optional, unnamed;
    for (const property & listed : given.properties) {
        (listed.is_required ? required : optional).push_back(entry(constant(json(listed.name)), *listed.value));
    }
    if (given.most == int(required.size())) {
        optional.clear();
    } else {
        for (const other_members & others : given.others) {
            if (is_python || !others.is_unasked) {
                unnamed.push_back(entry(other_name(given, others.name), *others.value));
            }
        }
    }
    if (is_python && !given.properties.empty()) {  // a model's past calls show members in any order
        optional.insert(optional.end(), unnamed.begin(), unnamed.end());
        return any_order(required, optional, comma) + " " + space;
    }
    // Only those that are not listed are counted here.
    const int least = optional.empty() && !unnamed.empty() ? fewer(given.least, required.size()) : 0;
    const int most  = unnamed.empty() ? 0 : fewer(given.most, required.size());

    const std::string other = rules.add_any_of(unnamed);
    std::string       body  = in_order(required, optional, repeated(comma + " " + other, least, most));
    if (required.empty()) {
        body += most == 0 ? "" : " | " + other + " " + repeated(comma + " " + other, fewer(least, 1), fewer(most, 1));
        body += given.least == 0 ? R"( | "")" : "";
    }
    return rules.add(body) + " " + space;
}

std::string grammar_of(const json & given) {
    const auto     shaped = shaped_schema::whole(given);
    grammar_writer writer(grammar_writer::JSON_ONLY, /* is_strict = */ true);
    writer.rules.define("root", writer.value(*shaped->root));
    return writer.rules.text;
}

}  // namespace dspark
