// Requests to Ollama's /api/chat and /api/generate.
#include "common.h"
#include "dspark/apis/shared/history.h"
#include "ollama.h"

namespace dspark::apis {

namespace {

// llama.cpp has these under the same names.
const std::set<std::string> SAMPLING_OPTIONS = { "temperature",
                                                 "top_k",
                                                 "top_p",
                                                 "min_p",
                                                 "typical_p",
                                                 "seed",
                                                 "repeat_last_n",
                                                 "repeat_penalty",
                                                 "presence_penalty",
                                                 "frequency_penalty",
                                                 "mirostat",
                                                 "mirostat_tau",
                                                 "mirostat_eta" };

// These say how to load a model, which the server's own flags decide, or Ollama itself no longer reads them.
const std::set<std::string> IDLE_OPTIONS = { "num_ctx",    "num_keep",       "num_batch",  "num_gpu",
                                             "num_thread", "main_gpu",       "numa",       "low_vram",
                                             "f16_kv",     "logits_all",     "vocab_only", "use_mmap",
                                             "use_mlock",  "embedding_only", "tfs_z",      "penalize_newline" };

void read_options(const field & options, request & out) {
    const json given = options ? options.members() : json::object();
    for (const auto & [name, value] : given.items()) {
        const field option = options[name.c_str()];
        if (name == "num_predict") {
            out.chat["max_tokens"] = option.integer() > 0 ? option.integer() : -1;
        } else if (name == "stop") {
            out.chat["stop"] = option.texts();
        } else if (SAMPLING_OPTIONS.count(name)) {
            constexpr int WHOLE_CONTEXT = 1 << 17;
            out.chat[name] = option.integer() == -1 && name == "repeat_last_n" ? json(WHOLE_CONTEXT) : value;
        } else if (!IDLE_OPTIONS.count(name)) {
            out.left_out.insert("options." + name);
        }
    }
}

// What the two routes share.
request read_settings(const json & given) {
    const field body(given);
    request     out(given);
    for (const char * key : { "options", "format", "think", "keep_alive", "logprobs", "top_logprobs", "prompt",
                              "system", "context", "raw" }) {
        out.chat.erase(key);
    }
    out.chat["stream"] = !body["stream"] || body["stream"].is_true();
    read_options(body["options"], out);

    if (const field think = body["think"]) {
        out.chat["reasoning_effort"] = think.is_text() ? think.text() : think.is_true() ? "medium" : "none";
    }
    if (const field format = body["format"]; format.is_text() && !format.is_unused()) {
        format.one_of({ "json" });
        out.chat["response_format"] = json::object({
            { "type", "json_object" }
        });
    } else if (format && !format.is_text()) {
        out.set_schema(format, "");
    }
    if (body["logprobs"].is_true() || (body["top_logprobs"] && body["top_logprobs"].integer() != 0)) {
        out.set_logprobs(body["top_logprobs"]);
    }
    return out;
}

content with_images(const field & text, const field & images) {
    content parts(text.text_or(""));
    for (const field & image : images.items()) {
        parts.add_image("data:image/jpeg;base64," + image.text());
    }
    return parts;
}

void read_ollama_message(const field & message, request & out) {
    const std::string role  = message["role"].one_of({ "system", "user", "assistant", "tool" });
    const auto        data  = role == "tool" ? result_as_data(message["content"]) : std::nullopt;
    const content     parts = data ? content(*data) : with_images(message["content"], message["images"]);
    if (role != "assistant") {
        message["tool_calls"].refuse_if_used("only the assistant's messages have calls.");
    }
    if (role == "tool") {
        out.add_result(message["tool_call_id"].text_or(""),
                       message[message["tool_name"].is_unused() ? "name" : "tool_name"].text_or(""), parts);
        return;
    }
    if (role == "assistant") {
        out.add_thinking(thinking_in(message));
    }
    out.add_message(role, parts);
    for (const field & call : message["tool_calls"].items()) {
        const field function = call["function"];
        out.add_call(call["id"].text_or(""), function["name"].text(), arguments_text(function["arguments"]));
    }
}

json messages_in(const field & context) {
    std::string bytes;
    for (const field & byte : context.items()) {
        bytes += (char) byte.integer();
    }
    const json messages = bytes.empty() ? json::array() : json::parse_no_throw(bytes);
    if (!messages.is_array()) {
        context.refuse("is not from a reply of this server. Leave it out to start a new conversation.");
    }
    return messages;
}

}  // namespace

json context_of(const json & messages) {
    const std::string bytes = messages.dump_safe();
    return std::vector<unsigned char>(bytes.begin(), bytes.end());
}

request read_ollama_chat(const json & given) {
    const field body(given);
    request     out = read_settings(given);
    for (const field & message : body["messages"].items()) {
        read_ollama_message(message, out);
    }
    for (const field & offered : body["tools"].items()) {
        const field function = offered["function"];
        if (!offered["type"].is_unused()) {
            offered["type"].one_of({ "function" });
        }
        out.add_function({ tool::FUNCTION, function["name"].text(), "" }, function["description"].text_or(""),
                         function["parameters"], function["strict"]);
    }
    out.finish(body["messages"]);
    return out;
}

request read_ollama_generate(const json & given) {
    const field body(given);
    request     out = read_settings(given);
    body["suffix"].refuse_if_used("send the text around a gap to /infill.");
    body["template"].refuse_if_used("the model's own is used. To write the whole prompt yourself, set 'raw'.");
    for (const char * key : { "width", "height", "steps" }) {
        body[key].refuse_if_used("the model writes text only.");
    }

    if (body["raw"].is_true()) {
        for (const char * key : { "system", "context", "images", "think" }) {
            body[key].refuse_if_used("with 'raw', the model sees the prompt alone.");
        }
        out.chat["prompt"] = body["prompt"].text();
        if (const field format = body["format"]; out.chat.contains("response_format")) {
            out.chat["json_schema"] = format.is_text() ? json::object({
                                                             { "type", "object" }
            }) :
                                                         format.object();
        }
        if (out.n_top_logprobs >= 0) {
            out.chat["n_probs"] = out.chat.at("top_logprobs");
            out.chat.erase("logprobs");
        }
        return out;
    }

    const std::string system = body["system"].text_or("");
    if (!system.empty()) {
        out.add_message("system", content(system));
    }
    const json earlier = messages_in(body["context"]);
    for (const field & message : field(earlier).items()) {
        if (system.empty() || message["role"].text() != "system") {
            read_ollama_message(message, out);
        }
    }
    out.add_message("user", with_images(body["prompt"], body["images"]));
    out.finish(body["prompt"]);
    return out;
}

}  // namespace dspark::apis
