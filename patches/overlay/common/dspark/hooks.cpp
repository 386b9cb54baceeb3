// Leads each hook to the room that does its work.
#include "hooks.h"

#include "../src/dspark/grammar/grammar-sampler.h"
#include "dspark/chat/minicpm5.h"
#include "dspark/draft/block-drafter.h"
#include "dspark/options/flags.h"
#include "dspark/sampling/sampler.h"
#include "dspark/schema/outline.h"
#include "json-schema-to-grammar.h"

#include <algorithm>

namespace dspark::hooks {

std::vector<common_arg> flags(const common_params & defaults) {
    return own_flags(defaults.speculative.dspark);
}

void add_api_keys(common_params & params, const std::vector<std::string> & keys) {
    for (const std::string & key : usable_api_keys(keys)) {
        params.api_keys.push_back(key);
    }
}

void add_api_key_file(common_params & params, const std::string & path) {
    add_api_keys(params, read_api_keys(path));
}

std::string preset_value(const std::string & text) {
    const common_json quoted = common_json::parse_no_throw(text);
    return quoted.is_string() ? quoted.get<std::string>() : text;
}

// A Llama model's KV cache always can.
bool can_always_remove_tokens(const llama_context * ctx) {
    char arch[16] = {};
    llama_model_meta_val_str(llama_get_model(ctx), "general.architecture", arch, sizeof(arch));
    return std::string_view(arch) == "llama";
}

llama_sampler * top_p_sampler(const common_params_sampling & params) {
    return make_top_p_sampler(params);
}

llama_sampler * dist_sampler(const common_params_sampling & params) {
    return make_dist_sampler(params);
}

uint32_t seed(const llama_sampler * chain) {
    return seed_of(chain);
}

bool shortlist_tokens(llama_sampler *                 chain,
                      const common_params_sampling &  params,
                      llama_context *                 ctx,
                      int                             output,
                      std::vector<llama_token_data> & storage,
                      llama_token_data_array &        candidates) {
    if (!keep_drawable(chain, params, ctx, output, storage)) {
        return false;
    }
    candidates = { storage.data(), storage.size(), -1, false };
    return true;
}

llama_sampler * grammar_sampler(const llama_vocab *              vocab,
                                const std::string &              grammar,
                                bool                             is_lazy,
                                const std::vector<std::string> & trigger_patterns,
                                const std::vector<llama_token> & trigger_tokens) {
    return make_grammar_sampler(vocab, grammar, is_lazy, trigger_patterns, trigger_tokens);
}

std::string schema_grammar(const common_json & schema) {
    return grammar_of(schema);
}

common_chat_schema_document schema_outline(const common_json & schema) {
    return outline_of(schema);
}

std::string write_with_schemas(const std::function<void(const common_grammar_builder &)> & write,
                               common_grammar_builder                                      builder) {
    grammar_writer schemas(grammar_writer::JSON_ONLY, /* is_strict = */ false);
    builder.add_schema = [&](const std::string & name, const common_chat_schema & schema) {
        return builder.add_rule(name, rule_of(schema, schemas));
    };
    write(builder);
    return schemas.rules.text;
}

common_chat_params minicpm5_calls(common_chat_params data, const autoparser::generation_params & inputs) {
    return with_minicpm5_calls(std::move(data), inputs);
}

bool may_repack_draft(const common_params_speculative & params) {
    return std::count(params.types.begin(), params.types.end(), COMMON_SPECULATIVE_TYPE_DRAFT_DSPARK) == 0;
}

bool prepare_draft(const common_params_speculative & params,
                   const llama_model *               draft,
                   const llama_model *               target,
                   llama_context_params &            context_params) {
    return block_drafter::prepare(params, draft, target, context_params);
}

}  // namespace dspark::hooks
