#include "reply.h"

#include "server-common.h"

namespace dspark::apis {

void reply::send(const std::string & name, const json & data) {
    events += (name.empty() ? "" : "event: " + name + "\n") + "data: " + data.dump_safe() + "\n\n";
}

void reply::send_empty_chunk(const std::string & id, const char * object, json choice) {
    choice["index"]         = 0;
    choice["finish_reason"] = nullptr;
    send("", {
                 { "id", id },
                 { "object", object },
                 { "created", std::time(nullptr) },
                 { "model", asked.chat.value("model", "") },
                 { "choices", json::array({ choice }) },
                 { "keep_alive", true },
    });
}

json reply::logprobs_of(const json & choice) const {
    json kept = json::array();
    for (json entry : json_value(json_value(choice, "logprobs", json()), "content", json::array())) {
        if (asked.n_top_logprobs == 0) {
            entry["top_logprobs"] = json::array();
        }
        if (!entry.at("bytes").empty()) {
            kept.push_back(entry);
        }
    }
    return kept;
}

std::optional<std::string> reply::stop_string(const json & chunk) const {
    const std::string word = chunk.value("stopping_word", "");
    for (const json & wanted : asked.chat.value("stop", json::array())) {  // a lone string gives itself
        if (!word.empty() && wanted == word) {
            return word;
        }
    }
    return {};
}

void block_reply::read(json chunk) {
    const json progress = chunk.value("prompt_progress", json());
    if (!progress.is_null()) {
        n_prompt = progress.value("total", 0);
        n_cached = progress.value("cache", 0);
    }
    if (const json usage = chunk.value("usage", json()); !usage.is_null()) {
        n_generated = usage.value("completion_tokens", 0);
        n_thinking  = usage.value("completion_tokens_details", json()).value("reasoning_tokens", 0);
    }
    last_chunk = std::move(chunk);
    if (!std::exchange(is_started, true)) {
        on_start();
    }
    if (!progress.is_null() && json_value(asked.original, "return_progress", false)) {
        on_progress(progress);
    }
    for (const json & choice : last_chunk.at("choices")) {
        const bool is_raw = choice.contains("text");
        read_delta(is_raw ? json::object({
                                { "content", choice.at("text") }
        }) :
                            choice.at("delta"),
                   logprobs_of(choice));
        finish_reason = json_value(choice, "finish_reason", finish_reason);
    }
}

void block_reply::read_delta(const json & delta, const json & logprobs) {
    add(block::THINKING, json_value(delta, "reasoning_content", std::string()));

    const std::string text = json_value(delta, "content", std::string());
    if (current && current->kind == block::CALL) {
        late_text += text;
    } else {
        add(block::TEXT, text, logprobs);
    }
    for (const json & call : delta.value("tool_calls", json::array())) {
        const json function = call.value("function", json::object());
        if (call.value("index", 0) >= n_calls) {
            add_late_text();
            block next;
            next.kind   = block::CALL;
            next.id     = call.value("id", "");
            next.called = asked.tool_named(function.value("name", ""));
            open(std::move(next));
            n_calls = call.value("index", 0) + 1;
        }
        add(block::CALL, function.value("arguments", ""));
    }
}

void block_reply::add(block::kind_type kind, const std::string & text, const json & logprobs) {
    if (text.empty()) {
        return;
    }
    if (!current || current->kind != kind) {
        block next;
        next.kind = kind;
        open(std::move(next));
    }
    current->text += text;
    current->logprobs.insert(logprobs);
    on_add(*current, text, logprobs);
}

void block_reply::add_late_text() {
    add(block::TEXT, std::exchange(late_text, ""));
}

void block_reply::open(block next) {
    close();
    current = std::move(next);
    on_open(*current);
}

void block_reply::close() {
    if (current) {
        if (current->kind == block::CALL) {
            current->is_cut = !json::parse_no_throw(current->text).is_object();
        }
        on_close(*current);
        current.reset();
        n_closed++;
    }
}

void block_reply::finish() {
    add_late_text();
    if (current) {
        current->is_cut = is_cut();
    }
    close();
    on_finish();
}

json block_reply::with_notices(json data) const {
    for (const char * key : { "stopped", "thinking_cut", "timings" }) {
        if (last_chunk.contains(key)) {
            data[key] = last_chunk.at(key);
        }
    }
    return data;
}

}  // namespace dspark::apis
