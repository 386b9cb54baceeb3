// All that the files of llama.cpp's common library call. Nearly every one includes this, so it holds declarations alone.
#pragma once

#include "llama.h"
#include "options/params.h"

#include <functional>
#include <iosfwd>
#include <string>
#include <vector>

class common_json;
struct common_arg;
struct common_chat_params;
struct common_chat_schema;
struct common_chat_schema_document;
struct common_grammar_builder;
struct common_params;
struct common_params_sampling;
struct common_params_speculative;
struct common_sampler;
struct common_speculative;

namespace autoparser {
struct generation_params;
}

namespace dspark {

class round_runner;

// A view of a common_sampler, whose type is private to one file.
struct sampler_parts {
    llama_sampler * grammar;           // null without one
    llama_sampler * reasoning_budget;  // likewise
    bool            is_grammar_due;    // the next token must fit it, which in a lazy one's thinking it need not
    bool            has_cut_thinking;  // the budget has forced a token
};

namespace hooks {

//
// Options
//

std::vector<common_arg> flags(const common_params & defaults);

// These throw if they find no key, so that a server which was asked for one never starts open.
void add_api_keys(common_params & params, const std::vector<std::string> & keys);
void add_api_key_file(common_params & params, const std::string & path);

// A preset's value may be a JSON string, in which a path can hold any character.
std::string preset_value(const std::string & text);

// Spares a start the trial step with which llama.cpp asks whether a context can forget its latest tokens.
bool can_always_remove_tokens(const llama_context * ctx);

//
// Sampling
//

llama_sampler * top_p_sampler(const common_params_sampling & params);
llama_sampler * dist_sampler(const common_params_sampling & params);
uint32_t        seed(const llama_sampler * chain);

// Makes `candidates` the few tokens that the chain could draw. False if it needs them all.
bool shortlist_tokens(llama_sampler *                 chain,
                      const common_params_sampling &  params,
                      llama_context *                 ctx,
                      int                             output,
                      std::vector<llama_token_data> & storage,
                      llama_token_data_array &        candidates);

// Defined in sampling.cpp.
sampler_parts parts_of(common_sampler * sampler);

//
// Grammars and tool calls
//

llama_sampler * grammar_sampler(const llama_vocab *              vocab,
                                const std::string &              grammar,
                                bool                             is_lazy,
                                const std::vector<std::string> & trigger_patterns,
                                const std::vector<llama_token> & trigger_tokens);

std::string                 schema_grammar(const common_json & schema);
common_chat_schema_document schema_outline(const common_json & schema);

// Lets `write` add its rules, with ours for each schema. Returns the rules that those refer to.
std::string write_with_schemas(const std::function<void(const common_grammar_builder &)> & write,
                               common_grammar_builder                                      builder);

common_chat_params minicpm5_calls(common_chat_params data, const autoparser::generation_params & inputs);

//
// Drafts
//

// Our drafter reads the Markov rows in place, which repacking would prevent.
bool may_repack_draft(const common_params_speculative & params);

// Between loading a draft and making its context. False, with the reason logged, if it misfits its target.
bool prepare_draft(const common_params_speculative & params,
                   const llama_model *               draft,
                   const llama_model *               target,
                   llama_context_params &            context_params);

// Those that run under our scheduler. Defined in draft/speculative.inc.
std::vector<round_runner *> runners_of(common_speculative * speculative);

}  // namespace hooks
}  // namespace dspark
