// The engine's tokenizer, grammars and schemas, for ctypes.
#include "../src/dspark/grammar/grammar-sampler.h"
#include "json-schema-to-grammar.h"

#include <cmath>

static std::string message;

extern "C" {

const char * last_message() {
    return message.c_str();
}

const llama_vocab * load_vocabulary(const char * path) {
    llama_log_set([](ggml_log_level, const char *, void *) {}, nullptr);
    llama_model_params params = llama_model_default_params();
    params.vocab_only         = true;
    const llama_model * model = llama_model_load_from_file(path, params);
    return model ? llama_model_get_vocab(model) : nullptr;
}

// The message is the grammar, or the refusal.
bool convert_schema(const char * schema) try {
    message = json_schema_to_grammar(common_json::parse(schema));
    return true;
} catch (const std::invalid_argument & error) {
    message = error.what();
    return false;
}

llama_sampler * new_sampler(const llama_vocab * vocab, const char * grammar, bool is_stock) try {
    return is_stock ? llama_sampler_init_grammar(vocab, grammar, "root") :
                      dspark::make_grammar_sampler(vocab, grammar, false, {}, {});
} catch (const std::invalid_argument & error) {
    message = error.what();
    return nullptr;
}

// Keeps the tokens that are allowed, and returns their number; -1 for a refusal.
int keep_allowed(llama_sampler * sampler, llama_token * tokens, size_t n_tokens) try {
    std::vector<llama_token_data> data;
    for (size_t i = 0; i < n_tokens; i++) {
        data.push_back({ tokens[i], 0, 0 });
    }
    llama_token_data_array candidates = { data.data(), n_tokens, -1, false };
    llama_sampler_apply(sampler, &candidates);
    int n_kept = 0;
    for (const llama_token_data & candidate : data) {
        if (std::isfinite(candidate.logit)) {
            tokens[n_kept++] = candidate.id;
        }
    }
    return n_kept;
} catch (const std::invalid_argument & error) {
    message = error.what();
    return -1;
}

bool accept_token(llama_sampler * sampler, llama_token token) try {
    llama_sampler_accept(sampler, token);
    return true;
} catch (const std::invalid_argument & error) {
    message = error.what();
    return false;
}
}
