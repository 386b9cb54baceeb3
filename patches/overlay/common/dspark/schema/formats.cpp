#include "formats.h"

#include <map>

namespace dspark {

namespace {

std::string date_pattern() {
    const std::string by_four  = "(0[48]|[2468][048]|[13579][26])";
    const std::string leap_day = R"((\d\d)" + by_four + "|" + by_four + "00)-02-29";
    return R"(((?!0000)\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|)" +
           leap_day + ")";
}

std::string ipv6_pattern(const std::string & ipv4) {
    const std::string group = "[0-9a-fA-F]{1,4}";
    const auto        many  = [&](const std::string & count) {
        return "(" + group + ":){" + count + "}";
    };
    const std::string last_two = "(" + group + ":" + group + "|" + ipv4 + ")";

    std::string pattern = many("6") + last_two;
    for (int n_after = 0; n_after <= 7; n_after++) {  // groups after the ::
        const std::string before = n_after == 7 ? "" : "(" + many("0," + std::to_string(6 - n_after)) + group + ")?";
        const std::string after  = n_after == 0 ? "" :
                                   n_after == 1 ? group :
                                                  many(std::to_string(n_after - 2)) + last_two;
        pattern += "|" + before + "::" + after;
    }
    return pattern;
}

// `wide` holds the characters beyond ASCII that the international form of each format allows.
void add_address_patterns(std::map<std::string, std::string> & patterns, const std::string & wide) {
    const std::string letter = "[A-Za-z0-9" + wide + "]";
    const std::string label  = letter + "(-*" + letter + ")*";
    const std::string word   = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~" + wide + "-]+";
    const std::string plain  = "([A-Za-z0-9._~:/?@!$&'()*+,;=" + wide + "-]|%[0-9a-fA-F]{2})*";
    const std::string rest   = R"((//\[[0-9a-fA-F:.]+\])?)" + plain + "(#" + plain + ")?";
    const std::string scheme = "[A-Za-z][A-Za-z0-9+.-]*:";
    const std::string prefix = wide.empty() ? "" : "idn-";
    const std::string uri    = wide.empty() ? "uri" : "iri";

    patterns[prefix + "hostname"] = "(?![^]*[^.]{64})" + label + R"((\.)" + label + ")*";
    patterns[prefix + "email"]    = word + R"((\.)" + word + ")*@" + label + R"((\.)" + label + ")+";
    patterns[uri]                 = scheme + rest;
    patterns[uri + "-reference"]  = "(" + scheme + ")?" + rest;
}

std::map<std::string, std::string> format_patterns() {
    const std::string hour_minute = R"(([01]\d|2[0-3]):[0-5]\d)";
    const std::string time        = hour_minute + R"(:[0-5]\d(\.\d{1,9})?(Z|[+-])" + hour_minute + ")";
    const std::string octet       = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
    const std::string ipv4        = octet + R"((\.)" + octet + "){3}";
    const std::string pointer     = "(/([^~/]|~[01])*)*";
    const auto        uuid        = [](const std::string & version) {
        return "[0-9a-fA-F]{8}-[0-9a-fA-F]{4}-" + version + "[0-9a-fA-F]{3}-[0-9a-fA-F]{12}";
    };
    std::map<std::string, std::string> patterns = {
        { "date",                  date_pattern()                                                                     },
        { "time",                  time                                                                               },
        { "date-time",             date_pattern() + "T" + time                                                        },
        { "duration",              R"(P(\d+W|(?=[\dT])(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+(\.\d+)?S)?)?))" },
        { "ipv4",                  ipv4                                                                               },
        { "ipv6",                  ipv6_pattern(ipv4)                                                                 },
        { "uuid",                  uuid("[0-9a-fA-F]{4}-[0-9a-fA-F]")                                                 },
        { "json-pointer",          pointer                                                                            },
        { "relative-json-pointer", R"((0|[1-9]\d*)(#|)" + pointer + ")"                                               },
        { "uri-template",          R"(([^\x00-\x20"<>\\^`{|}]|\{[+#./;?&]?[\w%][\w%.,:*]*\})*)"                       },
    };
    for (const char version : std::string("12345678")) {
        patterns[std::string("uuid") + version] = uuid(version + std::string("[0-9a-fA-F]{3}-[89abAB]"));
    }
    add_address_patterns(patterns, "");
    add_address_patterns(patterns, R"(\u00a1-\u{10ffff})");
    return patterns;
}

}  // namespace

std::string format_pattern(const std::string & format) {
    static const std::map<std::string, std::string> patterns = format_patterns();

    const auto found = patterns.find(format);
    return found == patterns.end() ? "" : "^(" + found->second + ")$";
}

}  // namespace dspark
