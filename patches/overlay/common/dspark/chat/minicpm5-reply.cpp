#include "dspark/schema/python-literal.h"
#include "minicpm5-format.h"

#include <algorithm>
#include <set>

namespace dspark::minicpm5 {

namespace {

using std::string_view;

constexpr size_t NOWHERE = string_view::npos;

bool take(string_view & text, string_view start) {
    const bool is_there = text.substr(0, start.size()) == start;
    text.remove_prefix(is_there ? start.size() : 0);
    return is_there;
}

bool could_become(string_view text, string_view marker) {
    return text.size() < marker.size() && marker.substr(0, text.size()) == text;
}

string_view after_space(string_view text) {
    return text.substr(std::min(text.find_first_not_of(" \t\r\n"), text.size()));
}

// Without an end that could become the marker.
string_view short_of(string_view text, string_view marker) {
    for (size_t length = std::min(text.size(), marker.size() - 1); length > 0; length--) {
        if (could_become(text.substr(text.size() - length), marker)) {
            return text.substr(0, text.size() - length);
        }
    }
    return text;
}

std::string as_json_text(string_view text) {
    return json(text).dump_safe();
}

// What a tool's schema says of one parameter, in any of its shapes.
class parameter_schema {
  public:
    parameter_schema(const offered_tool * tool, const std::string & name) {
        static const std::vector<shape> none;
        for (const shape & object : tool ? tool->parameters->root->shapes : none) {
            const auto listed = std::find_if(object.properties.begin(), object.properties.end(),
                                             [&](const property & next) { return next.name == name; });
            if (listed != object.properties.end()) {
                add(*listed->value);
            } else {
                for (const other_members & others : object.others) {
                    if (!others.is_unasked) {
                        add(*others.value);
                    }
                }
            }
        }
        types = choices.empty() ? unsigned(TYPE_ANY) : types;
    }

    unsigned types = 0;

    // Where text is allowed, 123 is a number only if the schema takes that number.
    bool means_literal(const std::string & as_json) const try {
        if (!(types & TYPE_STRING)) {
            return true;
        }
        const json  value = json::parse(as_json);
        work_budget budget(1'000'000 + 64 * as_json.size(), "");
        validator   checker(budget);
        return !value.is_string() &&
               (choices.empty() || std::any_of(choices.begin(), choices.end(), [&](const choice * next) {
                    return (next->types & type_of(value)) && checker.fits_all(next->sources, value);
                }));
    } catch (const std::invalid_argument &) {
        return true;
    }

  private:
    void add(const choice & next) {
        choices.push_back(&next);
        types |= next.types;
    }

    std::vector<const choice *> choices;
};

// Each of its steps moves `rest` on, and returns false where the text has run out.
class call_reader {
  public:
    call_reader(const reply_rules & asked, string_view text, bool is_partial) :
        rest(text),
        asked(asked),
        is_partial(is_partial) {}

    string_view                        rest;
    std::vector<common_chat_tool_call> calls;
    bool                               are_all_offered  = true;
    bool                               has_dropped_text = false;  // between parameters, or by one that came twice

    // The text before the next call, or before what could yet become one.
    string_view prose() {
        size_t start = rest.find(CALL);
        while (start != NOWHERE && !starts_call(start)) {
            start = rest.find(CALL, start + 1);
        }
        const string_view text = start != NOWHERE ? rest.substr(0, start) : is_partial ? short_of(rest, CALL) : rest;
        rest.remove_prefix(text.size());
        return text;
    }

    bool call() {
        std::string name;
        if (!take(rest, CALL) || !until(NAME_END, name)) {
            return false;
        }
        const offered_tool * tool = named(name);
        are_all_offered &= tool != nullptr;
        calls.push_back({ name, "{", "" });
        std::set<std::string> given;
        for (std::string & arguments = calls.back().arguments;;) {
            const size_t next = rest.find(PARAM), end = rest.substr(0, next).find(CALL_END);
            has_dropped_text |= !after_space(rest.substr(0, std::min(next, end))).empty();
            if (end != NOWHERE) {
                rest = after_space(rest.substr(end + CALL_END.size()));
                arguments += "}";
                return true;
            }
            if (!until(PARAM, name) || !until(NAME_END, name) ||
                !value(name, parameter_schema(tool, name), arguments)) {
                return false;
            }
            has_dropped_text |= !given.insert(name).second;
        }
    }

  private:
    const offered_tool * named(string_view name) const {
        const auto found =
            std::find_if(asked.tools.begin(), asked.tools.end(), [&](const auto & tool) { return tool.name == name; });
        return found == asked.tools.end() ? nullptr : &*found;
    }

    bool starts_call(size_t at) const {
        constexpr size_t LONGEST_NAME = 1024;

        const string_view after   = rest.substr(at + CALL.size(), LONGEST_NAME);
        const size_t      end     = std::min(after.find(NAME_END), after.size());
        const string_view name    = end < after.size() ? after.substr(0, end) : short_of(after, NAME_END);
        const bool        is_name = name.find_first_of("\"<>\n") == NOWHERE || named(name);
        return (at == 0 || rest[at - 1] != CODE_MARK) && is_name &&
               (end < after.size() ? end > 0 : is_partial && after.size() < LONGEST_NAME);
    }

    bool until(const std::string & marker, std::string & passed) {
        const size_t at = rest.find(marker);
        if (at != NOWHERE) {
            passed = rest.substr(0, at);
            rest.remove_prefix(at + marker.size());
        }
        return at != NOWHERE;
    }

    // A stream cannot take back the start of a literal that turns out to be text, so a literal comes whole.
    bool value(const std::string & name, const parameter_schema & wanted, std::string & arguments) {
        if (could_become(rest, CDATA)) {
            return false;
        }
        const std::string   start      = (arguments.size() > 1 ? "," : "") + as_json_text(name) + ":";
        const bool          is_wrapped = take(rest, CDATA);
        const std::string & closer     = is_wrapped ? CDATA_END : PARAM_END;

        const bool    is_text = (wanted.types & TYPE_STRING) && (is_wrapped || wanted.types == TYPE_STRING ||
                                                                 rest.substr(0, 1).find_first_of(" \t\r\n'\"") == 0);
        const literal found   = is_text ? literal{ literal::INVALID } : read_literal(rest);
        string_view   after   = rest.substr(found.length);
        if (found.status == literal::UNFINISHED || (found.status == literal::WHOLE && could_become(after, closer))) {
            if (is_partial || rest.find(closer) == NOWHERE) {
                return false;
            }
        } else if (found.status == literal::WHOLE && take(after, closer) && wanted.means_literal(found.as_json)) {
            arguments += start + found.as_json;
            rest = after;
            return true;
        }
        std::string text;
        const bool  is_whole = until(closer, text);
        arguments += start + as_json_text(is_whole ? string_view(text) : short_of(rest, closer));
        arguments.resize(arguments.size() - !is_whole);  // its closing quote
        return is_whole;
    }

    const reply_rules & asked;
    const bool          is_partial;
};

// Calls with which the thinking ends are the model's answer, if it gives no other. Any other call in it is only a
// thought. Until that is known, the text is held back.
void read_thinking(const reply_rules & asked,
                   string_view         thinking,
                   bool                is_open,
                   bool                is_partial,
                   common_chat_msg &   reply) {
    call_reader reader(asked, thinking, is_partial && is_open);
    while (!reader.rest.empty()) {
        reply.reasoning_content += reader.prose();

        const string_view start    = reader.rest;
        bool              is_whole = true;
        reader.calls.clear();
        reader.are_all_offered = true;
        string_view between;
        while (is_whole && !reader.rest.empty() && between.empty()) {
            is_whole = reader.call();
            between  = is_whole ? reader.prose() : "";
        }
        const bool is_last = between.empty() && reader.are_all_offered;
        if (is_partial && (is_last || !is_whole)) {
            return;
        }
        if (is_last && is_whole) {
            reply.tool_calls = reader.calls;
            return;
        }
        reader.rest = is_whole ? reader.rest : "";
        reply.reasoning_content += start.substr(0, start.size() - reader.rest.size());
    }
}

}  // namespace

common_chat_msg read_reply(const reply_rules & asked, const std::string & given, bool is_partial) {
    const std::string valid = json::parse(as_json_text(given)).get<std::string>();  // as UTF-8
    string_view       text  = valid;
    common_chat_msg   reply;
    reply.role = "assistant";

    take(text, TURN);
    if (asked.separates_thinking && is_partial && could_become(text, THINK)) {
        return reply;
    }
    if (asked.separates_thinking && take(text, THINK)) {
        text                 = after_space(text);
        const size_t end     = text.find(THINK_END);
        string_view  thought = end == NOWHERE && is_partial ? short_of(text, THINK_END) : text.substr(0, end);
        text                 = end == NOWHERE ? "" : after_space(text.substr(end + THINK_END.size()));
        if (text.empty()) {
            read_thinking(asked, thought, end == NOWHERE, is_partial, reply);
        } else {
            reply.reasoning_content = thought;
        }
    }
    if (asked.format && text.substr(0, 1) != "<") {  // an answer in JSON holds no call, whatever its strings say
        reply.content = text;
        return reply;
    }
    call_reader reader(asked, text, is_partial);
    do {
        reply.content += reader.prose();
    } while (reader.call());
    reply.tool_calls.insert(reply.tool_calls.end(), reader.calls.begin(), reader.calls.end());

    // The template puts this newline before a call. As part of the text, it would come back doubled.
    const bool may_precede_call = is_partial || !reader.calls.empty();
    if (may_precede_call && !asked.continues_after_newline && string_ends_with(reply.content, "\n")) {
        reply.content.pop_back();
    }
    return reply;
}

std::optional<common_chat_msg> read_whole_turn(const reply_rules & asked, const std::string & given) {
    string_view     text = after_space(given);
    common_chat_msg reply;
    if (!take(text, TURN)) {
        return {};
    }
    if (take(text, THINK)) {
        const size_t end = text.find(THINK_END);
        if (end == NOWHERE) {
            return {};
        }
        reply.reasoning_content = string_strip(std::string(text.substr(0, end)));
        text.remove_prefix(end + THINK_END.size());
    }
    call_reader reader(asked, text, /* is_partial = */ false);
    for (reply.content = reader.prose(); !reader.rest.empty(); reply.content += reader.prose()) {
        if (!reader.call() || reader.has_dropped_text) {
            return {};
        }
    }
    reply.content    = string_strip(reply.content);
    reply.tool_calls = reader.calls;
    return reply;
}

}  // namespace dspark::minicpm5
