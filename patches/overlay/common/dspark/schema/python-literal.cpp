#include "python-literal.h"

#include "../src/dspark/grammar/grammar-sampler.h"
#include "common.h"
#include "unicode.h"

#include <algorithm>
#include <charconv>

namespace dspark {

namespace {

// Throws a status when the text holds no whole literal.
class literal_reader {
  public:
    explicit literal_reader(std::string_view text) : text(text) {}

    literal read() {
        value(0);
        return { literal::WHOLE, out, at };
    }

  private:
    static constexpr int MAX_LITERAL_DEPTH = 256;

    char peek() const {
        if (at == text.size()) {
            throw literal::UNFINISHED;
        }
        return text[at];
    }

    bool take(char wanted) { return peek() == wanted && ++at; }

    static void require(bool is_right) {
        if (!is_right) {
            throw literal::INVALID;
        }
    }

    void skip_space() { at = std::min(text.find_first_not_of(" \t\r\n", at), text.size()); }

    void value(int depth) {
        require(depth < MAX_LITERAL_DEPTH);
        skip_space();
        if (take('[')) {
            container('[', ']', depth);
        } else if (take('{')) {
            container('{', '}', depth);
        } else if (peek() == '"' || peek() == '\'') {
            string();
        } else {
            word();
        }
        skip_space();
    }

    void container(char opener, char closer, int depth) {
        out += opener;
        for (const char * separator = ""; skip_space(), !take(closer); separator = ",") {
            out += separator;
            if (opener == '{') {
                require(peek() == '"' || peek() == '\'');
                value(depth + 1);
                require(take(':'));
                out += ':';
            }
            value(depth + 1);
            require(take(',') || peek() == closer);
        }
        out += closer;
    }

    void word() {
        static const std::map<std::string, std::string> constants = {
            { "True",  "true"  },
            { "False", "false" },
            { "None",  "null"  }
        };
        std::string given;
        while (std::string_view("0123456789+-.EeTtFfNnalorsu").find(peek()) != text.npos) {
            given += text[at++];
        }
        given = constants.count(given) ? constants.at(given) : given;
        require(!json::parse_no_throw(given).is_discarded());
        out += given;
    }

    uint32_t hexadecimal(size_t n_digits) {
        uint32_t value = 0;
        for (size_t i = 0; i < n_digits; i++, at++) {
            const char digit = peek();
            uint32_t   part  = 0;
            require(std::from_chars(&digit, &digit + 1, part, 16).ec == std::errc());
            value = value << 4 | part;
        }
        return value;
    }

    // After its backslash.
    std::string escape() {
        const char letter = peek();
        at++;
        if (const size_t index = std::string_view("abfnrtv\\/'\"").find(letter); index != text.npos) {
            return { "\a\b\f\n\r\t\v\\/'\""[index] };
        }
        if (letter != 'x' && letter != 'u' && letter != 'U') {
            return { '\\', letter };  // as Python keeps \d
        }
        uint32_t character = hexadecimal(letter == 'x' ? 2 : letter == 'u' ? 4 : 8);
        if (character >> 10 == 0xd800 >> 10) {
            require(take('\\') && take('u'));
            const uint32_t second = hexadecimal(4);
            require(second >> 10 == 0xdc00 >> 10);
            character = 0x10000 + ((character & 0x3ff) << 10) + (second & 0x3ff);
        }
        require(character <= 0x10ffff && character >> 11 != 0xd800 >> 11);
        return common_unicode_cpt_to_utf8(character);
    }

    void string() {
        std::string held;
        for (const char quote = text[at++]; !take(quote);) {
            held += take('\\') ? escape() : std::string(1, text[at++]);
        }
        out += json(held).dump_safe();
    }

    const std::string_view text;
    size_t                 at = 0;
    std::string            out;
};

bool is_printable(uint32_t character) {
    static const auto hidden = unicode_ranges(0x89);  // separators, controls and the unassigned

    const auto after = std::upper_bound(hidden.begin(), hidden.end(), std::pair(character, UINT32_MAX));
    return character == ' ' || after == hidden.begin() || std::prev(after)->second < character;
}

}  // namespace

std::string python_quoted(const std::string & text) {
    const char  quote = text.find('\'') != text.npos && text.find('"') == text.npos ? '"' : '\'';
    std::string out(1, quote);
    for (size_t at = 0; at < text.size();) {
        const utf8_parse_result parsed = common_parse_utf8_codepoint(text, at);
        const size_t            length = std::max<size_t>(parsed.bytes_consumed, 1);
        const uint32_t          code   = parsed.codepoint;
        if (const char c = text[at]; c == quote || c == '\\') {
            out += { '\\', c };
        } else if (c == '\n' || c == '\r' || c == '\t') {
            out += c == '\n' ? "\\n" : c == '\r' ? "\\r" : "\\t";
        } else if (parsed.status != utf8_parse_result::SUCCESS || is_printable(code)) {
            out += text.substr(at, length);
        } else {
            out += string_format(code < 0x100 ? "\\x%02x" : code < 0x10000 ? "\\u%04x" : "\\U%08x", code);
        }
        at += length;
    }
    return out + quote;
}

std::string python_scalar(const json & value) {
    return value.is_string()  ? python_quoted(value.get<std::string>()) :
           value.is_boolean() ? (value.get<bool>() ? "True" : "False") :
           value.is_null()    ? "None" :
                                value.dump();
}

literal read_literal(std::string_view text) try {
    return literal_reader(text).read();
} catch (literal::status_type status) {
    return { status };
}

}  // namespace dspark
