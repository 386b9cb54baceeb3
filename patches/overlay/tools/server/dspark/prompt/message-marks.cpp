#include "message-marks.h"

#include "chat-rules.h"

#include <algorithm>
#include <random>

namespace dspark {

constexpr int CONTROL = LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_UNKNOWN;

// Digits pass through every filter unchanged.
static const std::string & the_mark() {
    static const std::string mark = [] {
        std::random_device random;
        return string_format("%010u%010u", random(), random());
    }();
    return mark;
}

message_marks::message_marks(const llama_vocab * vocab, const server_chat_params & options) :
    vocab(vocab),
    options(options) {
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

std::string_view message_marks::added_at(std::string_view text) const {
    if (is_first_byte[static_cast<uint8_t>(text[0])]) {
        for (size_t length : lengths) {
            if (length <= text.size() && added.count(text.substr(0, length))) {
                return text.substr(0, length);
            }
        }
    }
    return {};
}

bool message_marks::is_control(std::string_view piece) const {
    return !piece.empty() && (llama_vocab_get_attr(vocab, added.at(piece)) & CONTROL);
}

// The next part of the message could complete it.
bool message_marks::could_start_added(std::string_view end) const {
    return is_first_byte[static_cast<uint8_t>(end[0])] && end.size() < *lengths.begin() &&
           std::any_of(
               added.begin(), added.end(),
               [&](const auto & token) { return token.first.substr(0, end.size()) == end; });
}

std::vector<std::pair<size_t, std::string_view>> message_marks::controls_in(std::string_view text) const {
    std::vector<std::pair<size_t, std::string_view>> found;
    for (size_t at = 0; at < text.size();) {
        const std::string_view piece = added_at(text.substr(at));
        if (is_control(piece)) {
            found.emplace_back(at, piece);
        }
        at += std::max<size_t>(piece.size(), 1);
    }
    return found;
}

// After the first character, since templates look for "<" to decide on quoting.
std::string message_marks::marked(std::string_view text, const std::set<llama_token> & spared) {
    std::string out;
    while (!text.empty()) {
        const std::string_view piece    = added_at(text);
        const bool             is_whole = !piece.empty() && (!is_control(piece) || spared.count(added.at(piece)));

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

json message_marks::marked_json(const json & value) {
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

// Decoded first, as JSON has other ways to spell a character.
void message_marks::mark_json_text(std::string & text) {
    const json        value    = json::parse_no_throw(text);
    const size_t      n_before = n_found;
    const std::string changed  = value.is_discarded() ? marked(text) : marked_json(value).dump();
    if (n_found > n_before) {
        text = changed;
    }
}

// Templates cut a past reply at these and drop some of the parts. Only the end of thinking that opens it may be seen.
void message_marks::hide_separators(common_chat_msg & reply) {
    std::string & text   = reply.content;
    const size_t  end    = text.find("</think>");
    const size_t  start  = text.rfind("<think>", end);
    const bool    thinks = end != text.npos && (start == text.npos || start == text.find_first_not_of(" \t\r\n"));

    const size_t from = thinks ? end + 1 : 0;
    std::string  rest = text.substr(from);
    string_replace_all(rest, "</think>", "</" + the_mark() + "think>");
    string_replace_all(rest, "<tool_sep>", "<" + the_mark() + "tool_sep>");
    n_found += from + rest.size() > text.size();
    text.replace(from, text.npos, rest);
}

void message_marks::mark_message(common_chat_msg & message) {
    for (std::string * text :
         { &message.role, &message.content, &message.reasoning_content, &message.tool_name, &message.tool_call_id }) {
        *text = marked(*text);
    }
    for (auto & part : message.content_parts) {
        part.text = marked(part.text);
    }
    for (auto & call : message.tool_calls) {
        mark_json_text(call.arguments);
        call.name = marked(call.name);
        call.id   = marked(call.id);
    }
    mark_json_text(message.extra_json);
    if (message.role == "assistant") {
        hide_separators(message);
    }
}

static bool has_prefill(const common_chat_templates_inputs & inputs) {
    return inputs.continue_final_message != COMMON_CHAT_CONTINUATION_NONE && !inputs.messages.empty();
}

void message_marks::mark(common_chat_templates_inputs & inputs) {
    for (size_t i = 0; i + has_prefill(inputs) < inputs.messages.size(); ++i) {
        mark_message(inputs.messages[i]);
    }
    for (auto & argument : inputs.chat_template_kwargs) {
        mark_json_text(argument.second);
    }
    // The tools also make the grammar, where a mark would have to be written. As an argument, they replace the
    // template's variable alone.
    const size_t n_before = n_found;
    const json   tools    = marked_json(common_chat_tools_to_json_oaicompat(inputs.tools));
    if (n_found > n_before) {
        inputs.chat_template_kwargs.emplace("tools", tools.dump());
    }
}

// The parser reads a prefill too, so it is marked only now. It may begin a call, in the tokens that calls are made of.
void message_marks::mark_prefill(std::string &               rendered,
                                 const common_chat_msg &     prefill,
                                 const common_chat_session & session) {
    common_params_sampling sampling;
    session.apply_sampling(sampling);
    std::set<llama_token> spared;
    for (const llama_token token : sampling.preserved_tokens) {
        if (is_reply_text(vocab, token)) {
            spared.insert(token);
        }
    }
    const size_t start = rendered.size() - std::min(session.generation_prompt().size(), rendered.size());
    size_t       end   = rendered.size();
    for (const std::string & text : { prefill.render_content(), prefill.reasoning_content }) {
        const std::string changed = marked(text, spared);
        const size_t      at      = std::string_view(rendered).substr(0, end).rfind(text);
        if (at != text.npos && at >= start) {
            rendered.replace(at, text.size(), changed);
            end = at;
        } else if (controls_in(changed).size() < controls_in(text).size()) {
            throw std::invalid_argument(
                "the last message holds the name of a control token, which this model's chat template cannot continue "
                "as text; leave that name out");
        }
    }
}

// A few templates show a response format, and they take it from where the grammar does.
void message_marks::require_schema_unseen(const common_chat_templates_inputs & inputs,
                                          const std::string &                  rendered) const {
    const auto controls = controls_in(inputs.json_schema);
    if (controls.empty()) {
        return;
    }
    common_chat_templates_inputs plain = inputs;
    plain.json_schema                  = R"({"type": "object"})";
    if (common_chat_templates_apply(options.tmpls.get(), plain).prompt.str() != rendered) {
        throw std::invalid_argument(
            "response_format holds '" + std::string(controls.front().second) +
            "', which this model's chat template would turn into a control token; leave it out");
    }
}

std::string message_marks::unmarked(std::string text) {
    string_replace_all(text, the_mark(), "");
    return text;
}

llama_tokens message_marks::tokenized(const std::string & rendered) const {
    llama_tokens tokens;
    if (llama_vocab_get_add_bos(vocab)) {
        tokens.push_back(llama_vocab_bos(vocab));
    }
    size_t     start    = 0;
    const auto add_text = [&](size_t end) {
        const auto plain = common_tokenize(vocab, unmarked(rendered.substr(start, end - start)), false, false);
        tokens.insert(tokens.end(), plain.begin(), plain.end());
    };
    for (const auto & [at, name] : controls_in(rendered)) {
        add_text(at);
        tokens.push_back(added.at(name));
        start = at + name.size();
    }
    add_text(rendered.size());
    return tokens;
}

json message_marks::prompt(const common_chat_templates_inputs & inputs, const common_chat_session & session) {
    std::string rendered = session.prompt().str();
    require_schema_unseen(inputs, rendered);
    if (has_prefill(inputs)) {
        mark_prefill(rendered, inputs.messages.back(), session);
    }
    if (n_found == 0) {
        return rendered;
    }
    if (!options.allow_image && !options.allow_audio && !options.allow_video) {
        return tokenized(rendered);
    }
    // A projector takes its prompt as a string, in which every name becomes its token.
    const std::string          text = unmarked(rendered);
    std::map<std::string, int> n_own;
    for (const auto & control : controls_in(rendered)) {
        n_own[std::string(control.second)]++;
    }
    for (const auto & control : controls_in(text)) {
        if (const std::string name(control.second); n_own[name]-- == 0) {
            throw std::invalid_argument("the request holds '" + name +
                                        "', which would become a control token in a model that has a multimodal "
                                        "projector; leave it out, or serve the model without the projector");
        }
    }
    return text;
}

}  // namespace dspark
