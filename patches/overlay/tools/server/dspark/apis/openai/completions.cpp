#include "completions.h"

#include "dspark/apis/shared/errors.h"
#include "server-common.h"

namespace dspark::apis {

namespace {

size_t count_characters(const std::string & text) {
    return std::count_if(text.begin(), text.end(), [](char c) { return (c & 0xc0) != 0x80; });
}

class completions_writer : public reply {
  public:
    // The prompts are needed only for an echo and for log-probabilities.
    completions_writer(request given, std::vector<std::string> prompts) :
        reply(std::move(given)),
        prompts(std::move(prompts)) {}

    void read(json chunk) override {
        id = chunk.value("id", id);
        if (!prompts.empty()) {
            for (json & choice : chunk.at("choices")) {
                complete(choice);
            }
        }
        json_value(asked.chat, "stream", false) ? send("", chunk) : void(whole = std::move(chunk));
    }

    void finish() override { events += "data: [DONE]\n\n"; }

    void fail(const json & error) override { send("", error_object(openai_error(error))); }

    void keep_alive() override {
        send_empty_chunk(id, "text_completion",
                         json::object({
                             { "text",     ""      },
                             { "logprobs", nullptr }
        }));
    }

  private:
    // Each prompt's replies are numbered one after another.
    void complete(json & choice) {
        const int           index     = choice.value("index", 0);
        const int           n_replies = json_value(asked.chat, "n_cmpl", json_value(asked.chat, "n", 1));
        const std::string & prompt    = prompts.at(index / n_replies);
        if (!offsets.count(index)) {
            offsets[index] = count_characters(prompt);
            choice["text"] = (field(asked.original)["echo"].is_true() ? prompt : "") + choice.value("text", "");
        }
        if (asked.n_top_logprobs >= 0) {
            choice["logprobs"] = as_lists(logprobs_of(choice), offsets[index]);
        }
    }

    static json as_lists(const json & entries, size_t & offset) {
        json lists = json::object();
        for (const char * key : { "tokens", "token_logprobs", "top_logprobs", "text_offset" }) {
            lists[key] = json::array();
        }
        for (const json & entry : entries) {
            const std::string token     = entry.at("token");
            json              likeliest = json::object();
            for (const json & other : entry.at("top_logprobs")) {
                if (const std::string text = other.at("token"); !likeliest.contains(text)) {
                    likeliest[text] = other.at("logprob");
                }
            }
            likeliest[token] = entry.at("logprob");
            lists["tokens"].push_back(token);
            lists["token_logprobs"].push_back(entry.at("logprob"));
            lists["top_logprobs"].push_back(likeliest);
            lists["text_offset"].push_back(offset);
            offset += count_characters(token);
        }
        return lists;
    }

    const std::vector<std::string> prompts;
    std::map<int, size_t>          offsets;  // by choice: the characters so far, with those of its prompt
    std::string                    id;
};

// What is answered here leaves the request, so that a router's model does not answer it again.
request read_completion(const json & given) {
    const field body(given);
    request     out(given);
    if (!body["prompt"] || body["prompt"].value().empty()) {
        body["prompt"].refuse("is required.");
    }
    body["stream"].is_true();
    body["stop"].texts();
    body["suffix"].refuse_if_used("send the text around a gap to /infill.");
    if (const field best_of = body["best_of"]; best_of && best_of.integer() > (body["n"] ? body["n"].integer() : 1)) {
        best_of.refuse(
            "is not supported above 'n'. Ask for that many replies with 'n' and 'logprobs', and choose one.");
    }
    if (const field n_top = body["logprobs"]; !n_top.is_unused()) {
        body["echo"].refuse_if_used(
            "with 'logprobs' it asks for those of the prompt, which this server does not give.");
        body["post_sampling_probs"].refuse_if_used("with 'logprobs', the lists hold the model's own. Use 'n_probs'.");
        out.set_logprobs(n_top);
        out.chat["n_probs"] = out.chat.at("top_logprobs");
    }
    for (const char * key : { "echo", "logprobs", "top_logprobs" }) {
        out.chat.erase(key);
    }
    return out;
}

// A prompt is a text or a list of tokens, and a request may have a list of prompts.
std::vector<std::string> prompt_texts(const inner_server &    server,
                                      const server_http_req & outer,
                                      const request &         asked) {
    const field given   = field(asked.original)["prompt"];
    const bool  is_list = given.value().is_array() && !json_is_array_and_contains_numbers(given.value());

    std::vector<std::string> texts;
    for (const field & prompt : is_list ? given.items() : std::vector<field>{ given }) {
        if (prompt.is_text()) {
            texts.push_back(prompt.text());
            continue;
        }
        std::vector<int> tokens;
        for (const field & token : prompt.items()) {
            tokens.push_back(token.integer());
        }
        const json question = {
            { "model",  asked.chat.at("model") },
            { "tokens", tokens                 }
        };
        texts.push_back(server.detokenize.ask(outer, question).at("content"));
    }
    return texts;
}

}  // namespace

server_http_res_ptr openai_completions(const inner_server & server, const server_http_req & outer) {
    request asked       = read_completion(json::parse(outer.body));
    asked.chat["model"] = server.chosen(outer, asked.chat, purpose::CHAT, 400).name;

    const bool is_streamed   = json_value(asked.chat, "stream", false);
    const int  patience      = json_value(asked.chat, "sse_ping_interval", server.params.sse_ping_interval);
    const bool needs_prompts = field(asked.original)["echo"].is_true() || asked.n_top_logprobs >= 0;

    auto prompts  = needs_prompts ? prompt_texts(server, outer, asked) : std::vector<std::string>();
    auto response = std::make_unique<exchange>(server.completion, outer, asked.chat.dump_safe());
    auto writer   = std::make_unique<completions_writer>(std::move(asked), std::move(prompts));
    is_streamed ? response->translate_stream(std::move(writer), patience) :
                  response->translate_whole(std::move(writer));
    return response;
}

}  // namespace dspark::apis
