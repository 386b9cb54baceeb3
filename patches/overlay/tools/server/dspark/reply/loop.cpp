#include "loop.h"

#include "loop-grammar.h"
#include "server-task.h"

#include <algorithm>
#include <string_view>

namespace dspark {

namespace {

constexpr int LOOP_REPEATS = 4;  // fewer are never a loop
constexpr int TABLE_FACTOR = 8;  // a table may repeat itself for this many times the limit

// Detokenizing would tidy the spaces.
std::string spelled_out(const llama_vocab * vocab, const llama_tokens & tokens) {
    std::string text;
    for (const llama_token token : tokens) {
        text += common_token_to_piece(vocab, token);
    }
    return text;
}

bool is_blank_byte(char byte) {
    return byte == ' ' || (byte >= '\t' && byte <= '\r');
}

// Without what a copy may change: its indentation, and the escapes that it gets in a JSON string.
std::string without_layout(std::string_view text) {
    std::string kept;
    for (size_t at = 0; at < text.size(); at++) {
        if (text[at] == '\\') {
            at += text.substr(at + 1, 1).find_first_of("nrt") == 0;
        } else if (!is_blank_byte(text[at])) {
            kept += text[at];
        }
    }
    return kept;
}

int most_in_a_row(std::string_view text, std::string_view passage) {
    int most = 0;
    for (size_t at = text.find(passage); at != text.npos; at = text.find(passage, at)) {
        int count = 0;
        for (; text.substr(at, passage.size()) == passage; at += passage.size()) {
            count++;
        }
        most = std::max(most, count);
    }
    return most;
}

// Numbers, or cells as Markdown, CSV, HTML, LaTeX, JSON and aligned columns have them.
bool is_table_text(const std::string & passage) {
    static constexpr std::string_view MARKS[] = {
        "|",  "\xe2\x94\x82", "</td>", " & ",   "\":",   "\",",    "',",     "],",
        "},", "null,",        "None,", "true,", "True,", "false,", "False,",
    };

    const std::string text      = passage + passage;  // it may start anywhere in a row
    bool              has_digit = false, has_letter = false;
    for (size_t at = 0; at < passage.size(); at++) {
        const unsigned char    byte = text[at];
        const std::string_view rest = std::string_view(text).substr(at + 1);

        const bool is_bare_comma = (byte == ',' || byte == ';') && !is_blank_byte(rest[0]);
        const bool ends_column   = !is_blank_byte(byte) && (rest[0] == '\t' || rest.substr(0, 3) == "   ");
        if (is_bare_comma || ends_column) {
            return true;
        }
        has_digit |= byte >= '0' && byte <= '9';
        has_letter |= byte >= 0x80 || ((byte | 0x20) >= 'a' && (byte | 0x20) <= 'z');
    }
    return (has_digit && !has_letter) ||
           std::any_of(std::begin(MARKS), std::end(MARKS), [&](auto mark) { return text.find(mark) != text.npos; });
}

}  // namespace

bool loop_guard::add(llama_token token, const server_task & task, const llama_model * model, int n_left) {
    const int limit = task.params.dspark.loop_limit;
    if (limit == 0) {
        return false;
    }
    reply.push_back(token);

    int n_explained = 0;  // by a shorter period, whose multiples repeat as well
    for (int period = 1; period <= std::min<int>(reply.size() - 1, MAX_PERIOD) && !is_found; period++) {
        repetition & run = by_period[period - 1];
        if (token != reply[reply.size() - 1 - period]) {
            run = {};
            continue;
        }
        const int length = ++run.n_equal + period;
        if (length > n_explained && length >= std::max({ limit, LOOP_REPEATS * period, run.n_spared })) {
            run.n_spared = spared_length(period, task, model, n_left);
            is_found     = length >= run.n_spared;
        }
        n_explained = std::max(n_explained, length);
    }
    return is_found;
}

// The first cause that reaches beyond the present length counts, so the cheapest come first. A model may miscount a copy
// or choose more than the grammar's minimum, so it gets the limit on top of those.
int loop_guard::spared_length(int period, const server_task & task, const llama_model * model, int n_left) {
    const llama_vocab * vocab  = llama_model_get_vocab(model);
    const int           length = by_period[period - 1].n_equal + period;
    const int           limit  = task.params.dspark.loop_limit;

    std::string passage = spelled_out(vocab, { reply.end() - period, reply.end() });
    if (!passage.empty() && passage.back() == '\\') {  // keeps an escape in one piece
        std::rotate(passage.begin(), passage.end() - 1, passage.end());
    }
    if (length / TABLE_FACTOR < limit && is_table_text(passage)) {
        return TABLE_FACTOR * limit;
    }
    // The prompt may have it from another starting point, which hides one repeat.
    if (const int n_copied = copied_repeats(passage, task, vocab) + 1;
        n_copied >= LOOP_REPEATS && n_copied * period + limit > length) {
        return n_copied * period + limit;
    }
    const int end = required_end(period, task, model, n_left);
    return end > 0 ? length + (end - static_cast<int>(reply.size())) + limit : 0;
}

int loop_guard::copied_repeats(const std::string & passage, const server_task & task, const llama_vocab * vocab) {
    if (!prompt) {
        prompt = spelled_out(vocab, task.tokens.get_text_tokens());
    }
    if (const std::string bare = without_layout(passage); !bare.empty()) {
        return most_in_a_row(without_layout(*prompt), bare);
    }
    return passage.empty() ? 0 : most_in_a_row(*prompt, passage);
}

// The reply's length at which the grammar first lets the repetition end; 0 if it has long done so, or never will.
int loop_guard::required_end(int period, const server_task & task, const llama_model * model, int n_left) {
    if (common_grammar_value(task.params.sampling.grammar).empty()) {
        return 0;
    }
    // The slot's own sampler is of no use here: after a draft, it is some tokens ahead.
    if (!unused_sampler) {
        common_params_sampling params = task.params.sampling;
        unused_sampler.reset(common_sampler_init(model, params));
    }
    // It looks from some way back, or it would cut a reply that has just written its last required item.
    const int n_back = std::max(task.params.dspark.loop_limit / 2, period);
    const int start  = reply.size() - n_back;

    const common_sampler_ptr sampler(common_sampler_clone(unused_sampler.get()));
    for (int i = 0; i < start; i++) {
        common_sampler_accept(sampler.get(), reply[i], true);
    }
    const sampler_parts parts = hooks::parts_of(sampler.get());
    const llama_tokens  passage(reply.begin() + start, reply.begin() + start + period);
    const int n_repeats = required_repeats(parts.is_grammar_due ? parts.grammar : nullptr, llama_model_get_vocab(model),
                                           passage, std::max(1, n_back / period / 2), (n_back + n_left) / period);
    return n_repeats > 0 ? start + n_repeats * period : 0;
}

}  // namespace dspark
