#include "arguments.h"

#include "common.h"

namespace dspark::apis {

namespace {

// Where a piece of JSON stands at its end.
struct open_json {
    std::string closers;           // of the objects and lists that are open, innermost first
    size_t      last_entry   = 0;  // a cut here leaves out the last member or item
    size_t      last_escape  = 0;
    bool        is_in_string = false;

    explicit open_json(const std::string & text) {
        for (size_t at = 0; at < text.size(); ++at) {
            const char c = text[at];
            if (c == '"') {
                is_in_string = !is_in_string;
            } else if (is_in_string) {
                last_escape = c == '\\' ? at++ : last_escape;
            } else if (c == '{' || c == '[') {
                closers += c == '{' ? '}' : ']';
                last_entry = at + 1;
            } else if (c == ',') {
                last_entry = at;
            } else if ((c == '}' || c == ']') && !closers.empty()) {
                closers.pop_back();
            }
        }
        closers = std::string(closers.rbegin(), closers.rend());
    }
};

json closed_object(const std::string & text, bool keeps_cut_string) {
    const open_json          end(text);
    std::vector<std::string> attempts = { text };
    if (end.is_in_string && keeps_cut_string) {
        attempts = { text + '"', text.substr(0, end.last_escape) + '"' };
    }
    // Only the start of an entry may go. A member that opens with no quote was never JSON.
    const size_t next = text.find_first_not_of(", \t\r\n", end.last_entry);
    if (!end.closers.empty() && (next == std::string::npos || text[next] == '"' || end.closers[0] == ']')) {
        attempts.push_back(text.substr(0, end.last_entry));
    }
    for (const std::string & attempt : attempts) {
        if (json arguments = json::parse_no_throw(attempt + end.closers); arguments.is_object()) {
            return arguments;
        }
    }
    json wrapped = json::object();
    if (!string_strip(text).empty()) {
        wrapped["arguments"] = text;
    }
    return wrapped;
}

}  // namespace

json mended_arguments(const std::string & text) {
    return closed_object(text, true);
}

json finished_arguments(const std::string & text) {
    return closed_object(text, false);
}

std::string custom_input(const std::string & arguments) {
    const json given = mended_arguments(arguments);
    if (given.empty()) {
        return "";
    }
    const json input = given.value(CUSTOM_INPUT, given);
    return input.is_string() ? input.get<std::string>() : input.dump_safe();
}

}  // namespace dspark::apis
