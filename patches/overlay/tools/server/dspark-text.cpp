#include "dspark-text.h"

#include <algorithm>
#include <random>

constexpr int CONTROL = LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_UNKNOWN;

// Digits pass through every filter unchanged.
static const std::string & the_mark() {
    static const std::string mark = [] {
        std::random_device random;
        return string_format("%010u%010u", random(), random());
    }();
    return mark;
}

dspark_text::dspark_text(const llama_vocab * vocab) : vocab(vocab) {
    for (llama_token token = 0; vocab && token < llama_vocab_n_tokens(vocab); ++token) {
        if (llama_vocab_get_attr(vocab, token) & (CONTROL | LLAMA_TOKEN_ATTR_USER_DEFINED)) {
            const std::string_view text = llama_vocab_get_text(vocab, token);
            if (!text.empty()) {
                added[text] = token;
                lengths.insert(text.size());
                is_first_byte[static_cast<uint8_t>(text[0])] = true;
            }
        }
    }
}

std::string_view dspark_text::added_at(std::string_view text) const {
    if (is_first_byte[static_cast<uint8_t>(text[0])]) {
        for (size_t length : lengths) {
            if (length <= text.size() && added.count(text.substr(0, length))) {
                return text.substr(0, length);
            }
        }
    }
    return {};
}

bool dspark_text::is_control(std::string_view piece) const {
    return !piece.empty() && (llama_vocab_get_attr(vocab, added.at(piece)) & CONTROL);
}

// The next part of the message could complete it.
bool dspark_text::could_start_added(std::string_view end) const {
    return is_first_byte[static_cast<uint8_t>(end[0])] && end.size() < *lengths.begin() &&
           std::any_of(
               added.begin(), added.end(),
               [&](const auto & token) { return token.first.substr(0, end.size()) == end; });
}

// After the first character, since templates look for "<" to decide on quoting.
std::string dspark_text::marked(std::string_view text) {
    std::string out;
    while (!text.empty()) {
        const std::string_view piece    = added_at(text);
        const bool             is_whole = !piece.empty() && !is_control(piece);

        size_t length = is_whole ? piece.size() : 1;
        while (length < text.size() && (text[length] & 0xc0) == 0x80) {
            length++;
        }
        out += text.substr(0, length);
        if (!piece.empty() || could_start_added(text)) {
            out += is_whole ? "" : the_mark();
            n_found++;
        }
        text.remove_prefix(length);
    }
    return out;
}

json dspark_text::marked_json(const json & value) {
    json out = value.is_object() ? json::object() : json::array();
    if (value.is_object()) {
        for (const auto & [key, item] : value.items()) {
            out[marked(key)] = marked_json(item);
        }
    } else if (value.is_array()) {
        for (const json & item : value) {
            out.push_back(marked_json(item));
        }
    } else {
        return value.is_string() ? json(marked(value.get<std::string>())) : value;
    }
    return out;
}

// Prose alone: the rest of a schema also makes the grammar, where a mark would have to be written.
json dspark_text::marked_schema(const json & schema) {
    if (schema.is_object()) {
        json out = json::object();
        for (const auto & [key, item] : schema.items()) {
            const bool is_prose = (key == "description" || key == "title") && item.is_string();
            const bool is_value = key == "enum" || key == "const";
            out[key]            = is_prose ? marked_json(item) : is_value ? item : marked_schema(item);
        }
        return out;
    }
    if (schema.is_array()) {
        json out = json::array();
        for (const json & item : schema) {
            out.push_back(marked_schema(item));
        }
        return out;
    }
    return schema;
}

void dspark_text::mark(common_chat_templates_inputs & inputs) {
    for (common_chat_msg & message : inputs.messages) {
        if (inputs.continue_final_message != COMMON_CHAT_CONTINUATION_NONE && &message == &inputs.messages.back()) {
            break;
        }
        for (std::string * text : { &message.role, &message.content, &message.reasoning_content, &message.tool_name,
                                    &message.tool_call_id }) {
            *text = marked(*text);
        }
        for (auto & part : message.content_parts) {
            part.text = marked(part.text);
        }
        for (auto & call : message.tool_calls) {
            // decoded first, as JSON has other ways to spell a character
            const json        arguments = json::parse_no_throw(call.arguments);
            const size_t      n_before  = n_found;
            const std::string text = arguments.is_discarded() ? marked(call.arguments) : marked_json(arguments).dump();
            if (n_found > n_before) {
                call.arguments = text;
            }
            call.name = marked(call.name);
            call.id   = marked(call.id);
        }
    }
    for (common_chat_tool & tool : inputs.tools) {
        tool.description = marked(tool.description);

        const json   schema   = json::parse_no_throw(tool.parameters);
        const size_t n_before = n_found;
        if (!schema.is_discarded()) {
            const std::string text = marked_schema(schema).dump();
            tool.parameters        = n_found > n_before ? text : tool.parameters;
        }
    }
}

std::string dspark_text::unmarked(std::string text) {
    string_replace_all(text, the_mark(), "");
    return text;
}

json dspark_text::prompt(const std::string & rendered) const {
    if (n_found == 0) {
        return rendered;
    }
    llama_tokens tokens;
    if (llama_vocab_get_add_bos(vocab)) {
        tokens.push_back(llama_vocab_bos(vocab));
    }
    size_t     start    = 0;
    const auto add_text = [&](size_t end) {
        const auto plain = common_tokenize(vocab, unmarked(rendered.substr(start, end - start)), false, false);
        tokens.insert(tokens.end(), plain.begin(), plain.end());
    };
    for (size_t at = 0; at < rendered.size();) {
        const std::string_view piece = added_at(std::string_view(rendered).substr(at));
        if (is_control(piece)) {
            add_text(at);
            tokens.push_back(added.at(piece));
            start = at + piece.size();
        }
        at += std::max<size_t>(piece.size(), 1);
    }
    add_text(rendered.size());
    return tokens;
}
