// Feeds the inputs that fuzz.py made to one of our parsers. Their sources are compiled here, with the sanitizers.
#include "common/dspark/chat/minicpm5-reply.cpp"
#include "common/dspark/pattern/matcher.cpp"
#include "common/dspark/pattern/pattern.cpp"
#include "common/dspark/pattern/regex-tree.cpp"
#include "common/dspark/schema/document.cpp"
#include "common/dspark/schema/formats.cpp"
#include "common/dspark/schema/grammar.cpp"
#include "common/dspark/schema/numbers.cpp"
#include "common/dspark/schema/python-literal.cpp"
#include "common/dspark/schema/rules.cpp"
#include "common/dspark/schema/shapes.cpp"
#include "common/dspark/schema/validator.cpp"
#include "common/dspark/schema/values.cpp"
#include "src/dspark/grammar/automaton.cpp"
#include "src/dspark/grammar/gbnf.cpp"
#include "src/dspark/grammar/grammar-sampler.cpp"
#include "src/dspark/tokenizer/split.cpp"
#include "src/dspark/tokenizer/tokenize.cpp"
#include "tools/server/dspark/apis/shared/arguments.cpp"
#include "tools/server/dspark/prompt/message-marks.cpp"

#define FORMAT PROMPT_FORMAT  // document.cpp has that name too
#include "tools/server/dspark/slots/prompt-store.cpp"
#undef FORMAT

#include <iostream>

namespace fs = std::filesystem;

static const llama_vocab * qwen;

static bool is_utf8(const std::string & text) {
    return common_unicode_cpts_to_utf8(unicode_cpts_from_utf8(text)) == text;
}

static std::string text_of(const llama_tokens & tokens) {
    std::string text;
    for (const llama_token token : tokens) {
        text += qwen->token_to_piece(token);
    }
    return text;
}

// Each returns whether the input was accepted, so that a run which only meets refusals shows.

static bool fuzz_splitter(const std::string & text) {
    const std::vector<std::string> all[] = {
        { R"(\p{N}{1,3})", dspark::llama3_pattern(R"(\p{N}+)") },
        { R"(\p{N})", dspark::GPT2_PATTERN },
        { dspark::llama3_pattern(R"(\p{N}{1,3})") },
    };
    for (const auto & patterns : all) {
        llama_tokens tokens;
        GGML_ASSERT(dspark::hooks::tokenize_by_word(*qwen, patterns, text, tokens));
        GGML_ASSERT(text_of(tokens) == common_unicode_cpts_to_utf8(unicode_cpts_from_utf8(text)));
    }
    return true;
}

static bool fuzz_message(const std::string & text) {
    static const server_chat_params    options   = {};
    static const auto                  templates = common_chat_templates_init(nullptr, "{{ messages[0].content }}");
    static const dspark::message_marks fresh(qwen, options);
    if (!is_utf8(text)) {
        return false;
    }
    dspark::message_marks        marker = fresh;
    common_chat_templates_inputs inputs;
    inputs.messages.resize(1);
    inputs.messages[0].content = text;
    inputs.messages[0].tool_calls.push_back({ "name", text, "id" });
    inputs.tools.push_back({
        "name", text, json::object({ { text, text } }
          ).dump()
    });
    marker.mark(inputs);

    const std::string & marked = inputs.messages[0].content;
    GGML_ASSERT(dspark::message_marks::unmarked(marked) == text);

    common_chat_templates_inputs shown;
    shown.messages.resize(1);
    shown.messages[0].role    = "user";
    shown.messages[0].content = marked;
    const json prompt         = marker.prompt(shown, common_chat_session(templates.get(), nullptr, shown));
    for (const llama_token token :
         prompt.is_array() ? prompt.get<llama_tokens>() : qwen->tokenize(marked, false, true)) {
        GGML_ASSERT(!qwen->is_control(token));
    }
    return true;
}

static bool fuzz_call(const std::string & text) {
    static const auto                   parameters = dspark::shaped_schema::usable(json::parse(R"({"properties":
        {"text": {"type": "string"}, "list": {"type": "array"}, "either": {"type": ["string", "number", "null"]}}})"));
    const dspark::minicpm5::reply_rules asked = { { { "f", parameters, false } }, nullptr, false, true, false, true };

    dspark::minicpm5::read_reply(asked, text.substr(0, text.size() / 2), true);
    const common_chat_msg reply = dspark::minicpm5::read_reply(asked, text, false);
    for (const auto & call : reply.tool_calls) {
        GGML_ASSERT(&call == &reply.tool_calls.back() || json::parse(call.arguments).is_object());
    }
    return !reply.tool_calls.empty();
}

static bool fuzz_arguments(const std::string & text) {
    dspark::apis::custom_input(text);
    GGML_ASSERT(dspark::apis::finished_arguments(text).is_object());
    return !dspark::apis::mended_arguments(text).contains("arguments");
}

// The input says how to damage a good file: pairs of a place and a byte, where byte 0 cuts the file there.
static bool fuzz_prompt_file(const std::string & damage) {
    common_params params;
    params.dspark.prompt_dir     = "prompts";
    params.dspark.prompt_dir_mib = 1;
    fs::remove_all("prompts");

    const dspark::prompt_store store(params);
    const llama_tokens         tokens = { 1, 2, 3, 4, 5 };
    store.keep(tokens, [](const std::string & file) { return bool(std::ofstream(file) << "a slot's state"); });
    const fs::path file = store.find(tokens, 5).value().file;

    std::ifstream     in(file, std::ios::binary);
    const std::string good(std::istreambuf_iterator<char>(in), {});
    std::string       bad = good;
    for (size_t at = 0; at + 1 < damage.size() && !bad.empty(); at += 2) {
        const size_t place = uint8_t(damage[at]) % bad.size();
        damage[at + 1] ? void(bad[place] = damage[at + 1]) : bad.resize(place);
    }
    std::ofstream(file, std::ios::binary) << bad;

    bool is_accepted = true;
    try {
        store.check(file);
    } catch (const std::runtime_error &) {
        is_accepted = false;
    }
    is_accepted &= store.find(tokens, 1).has_value();
    GGML_ASSERT(is_accepted == (bad == good));
    return is_accepted;
}

// Whatever a sampler allows, it must then accept.
static void follow_grammar(llama_sampler * sampler) {
    static std::mt19937 random(0);
    for (int step = 0; step < 20; step++) {
        std::vector<llama_token_data> data;
        for (int i = 0; i < 300; i++) {
            data.push_back({ llama_token(i < 256 ? i : random() % qwen->n_tokens()), 0, 0 });
        }
        std::shuffle(data.begin(), data.end(), random);
        llama_token_data_array candidates = { data.data(), data.size(), -1, false };
        llama_sampler_apply(sampler, &candidates);
        const auto allowed =
            std::find_if(data.begin(), data.end(), [](const auto & token) { return token.logit == 0; });
        if (allowed == data.end()) {
            return;
        }
        llama_sampler_accept(sampler, allowed->id);
    }
}

static bool fuzz_grammar(const std::string & text) try {
    follow_grammar(llama_sampler_ptr(dspark::make_grammar_sampler(qwen, text, false, {}, {})).get());
    return true;
} catch (const std::invalid_argument & refusal) {
    GGML_ASSERT(std::string(refusal.what()).find("does not fit") == std::string::npos);
    return false;
}

static bool fuzz_schema(const std::string & text) {
    std::string grammar;
    try {
        const json             given = json::parse(text);
        const dspark::document schema(given);
        dspark::work_budget    budget = schema.new_budget();
        dspark::validator(budget).check(schema.root(), given);  // any value will do
        grammar = dspark::grammar_of(given);
    } catch (const std::invalid_argument &) {
        return false;
    } catch (const common_json_error &) {
        return false;
    }
    return fuzz_grammar(grammar);
}

static bool fuzz_pattern(const std::string & text) try {
    std::string       rules;
    const std::string name = dspark::pattern_rules().rule({ text }, { '"' }, rules);
    GGML_ASSERT(fuzz_grammar(rules + "root ::= " + name));
    return true;
} catch (const std::invalid_argument &) {
    return false;
}

// Each input is a line with its length, and then its bytes. Prints a 0 or a 1 for each, as soon as it has passed.
int main(int, char ** arguments) {
    llama_log_set([](ggml_log_level, const char *, void *) {}, nullptr);
    common_log_set_verbosity_thold(-1);
    llama_model_params params = llama_model_default_params();
    params.vocab_only         = true;
    const llama_model_ptr model(llama_model_load_from_file(arguments[2], params));
    qwen = llama_model_get_vocab(model.get());

    const std::map<std::string, bool (*)(const std::string &)> targets = {
        { "splitter",    fuzz_splitter    },
        { "message",     fuzz_message     },
        { "call",        fuzz_call        },
        { "arguments",   fuzz_arguments   },
        { "prompt-file", fuzz_prompt_file },
        { "grammar",     fuzz_grammar     },
        { "schema",      fuzz_schema      },
        { "pattern",     fuzz_pattern     },
    };
    for (size_t length; std::cin >> length;) {
        std::string input(length, 0);
        std::cin.ignore().read(input.data(), length);
        std::cout << targets.at(arguments[1])(input) << std::flush;
    }
}
