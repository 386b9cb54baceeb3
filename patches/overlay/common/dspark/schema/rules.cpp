#include "rules.h"

#include "common.h"

namespace dspark {

std::string rule_list::add(const std::string & body) {
    std::string & name = names[body];
    if (name.empty()) {
        define(name = new_name(), body);
    }
    return name;
}

std::string rule_list::add_any_of(const std::vector<std::string> & alternatives) {
    return add(alternatives.empty() ? NOTHING : string_join(alternatives, " | "));
}

// No rule of llama.cpp's has such a name by chance.
std::string rule_list::new_name() {
    return "--" + std::to_string(n_names++);
}

void rule_list::define(const std::string & name, const std::string & body) {
    text += name + " ::= " + body + "\n";
}

std::string gbnf_literal(const std::string & text) {
    std::string out = "\"";
    for (const char c : text) {
        out += c == '"' || c == '\\' || uint8_t(c) < 0x20 ? string_format(R"(\x%02x)", c) : std::string(1, c);
    }
    return out + "\"";
}

std::string repeated(const std::string & item, int least, int most) {
    if (most == 0) {
        return R"("")";
    }
    return "(" + item + "){" + std::to_string(least) + "," + (most < 0 ? "" : std::to_string(most)) + "}";
}

}  // namespace dspark
