// All that libllama's own files call. Nearly every one of them includes this, so it holds declarations alone.
#pragma once

#include "llama.h"

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

class llama_kv_cells;
struct llama_layer;
struct llama_model_base;
struct llama_model_loader;
struct llama_ubatch;
struct llm_graph_context;

namespace dspark {

struct device_markov;
struct head_shortlist;
struct ready_graphs;

// What a draft's graph does in place of giving every logit. The drafter sets one of them, or neither.
struct draft_outputs {
    std::shared_ptr<device_markov>  markov;
    std::shared_ptr<head_shortlist> shortlist;
};

// Stored in GGUF files as general.file_type.
constexpr auto FILE_TYPE_W4 = static_cast<llama_ftype>(88);

// A run of text, or with a `token` the special token that stands in its place.
struct text_part {
    size_t      offset;
    size_t      length;
    llama_token token = LLAMA_TOKEN_NULL;
};

struct bare_vocabulary {
    uint32_t n_tokens;
    uint32_t mask;
};

struct named_tokens : std::vector<std::pair<std::string, llama_token>> {
    size_t count(const std::string & text) const;
};

namespace hooks {

//
// Loading, in load/ and draft/
//

// Reads part of a mapped file, into huge pages where its file system has them. False if the caller has to read it.
bool read_into_huge_pages(void * mapping, size_t begin, size_t end);

// Unless it is the output head too, only the rows of tokens that occur are ever read.
int token_embedding_flags(const llama_model_loader & loader);

// Returns flags for a draft's copy of the output head, which beside a sketch is seldom read.
int load_sketch(llama_model_base & draft);

//
// Graphs, in graph/ and draft/
//

// The CPU runs products that lie next to each other in the graph as one.
void keep_together(const llm_graph_context &          graph,
                   const llama_layer &                layer,
                   const std::vector<ggml_tensor *> & products);

// Attention sums in the order of these lists of cells, which must not depend on which cells happened to be free.
void order_cells(const llama_kv_cells & cells, const llama_ubatch & ubatch, ggml_tensor * lists);

// True if a draft reads the output of a Llama target's last layer, which is then computed for every token.
bool is_last_layer_read(const llm_graph_context & graph);

// Returns what goes on from layer `il`, which after the last one is the rows with logits.
ggml_tensor * after_layer(const llm_graph_context & graph,
                          const llama_model &       model,
                          int                       il,
                          ggml_tensor *             output,
                          ggml_tensor *             ffn_inp,
                          ggml_tensor *             out_ids);

// What a BERT model adds to each token's embedding.
ggml_tensor * token_types(const llm_graph_context & graph, const llama_model & model, ggml_tensor * first_row);

// For a draft whose heads the drafter has taken, once it has its hidden states. False if it needs logits.
bool build_shortlist(llm_graph_context & graph);

// Once it has those.
void build_device_markov(llm_graph_context & graph);

//
// Tokenizing, in tokenizer/
//

// All that a DSpark draft needs of its vocabulary, since it never sees text. Nothing for another model.
std::optional<bare_vocabulary> draft_vocabulary(llama_model_loader & loader);

// The tokens that llama.cpp's searches for markers such as <|im_end|> could match, in the map's order.
named_tokens possible_markers(const std::unordered_map<std::string, llama_token> & ids,
                              const std::function<bool(llama_token)> &             is_control);

// Cuts a text at its special tokens, which are listed longest first.
std::vector<text_part> split_at_special_tokens(const llama_vocab &              vocab,
                                               const std::vector<llama_token> & special,
                                               std::string_view                 text,
                                               bool                             takes_control);

// Makes those parts llama.cpp's list of fragments, whose type is private to one file.
template <typename List>
void list_fragments(List & fragments, const std::string & text, const std::vector<text_part> & parts) {
    for (auto part = parts.rbegin(); part != parts.rend(); ++part) {
        part->token == LLAMA_TOKEN_NULL ? fragments.emplace_front(text, part->offset, part->length) :
                                          fragments.emplace_front(part->token);
    }
}

// Appends the tokens of a text without special tokens, by byte-level BPE. False if it does not know the patterns.
bool tokenize_by_word(const llama_vocab &              vocab,
                      const std::vector<std::string> & patterns,
                      const std::string &              text,
                      std::vector<llama_token> &       output);

// As std::regex would, in linear time. `lengths` cuts the text into pieces, and the result cuts each again around every
// match. Throws std::runtime_error for syntax that no pre-tokenizer has used so far.
std::vector<size_t> split_by_pattern(const std::string &         text,
                                     const std::string &         pattern,
                                     const std::vector<size_t> & lengths);
std::vector<size_t> split_by_pattern(const std::wstring &        text,
                                     const std::wstring &        pattern,
                                     const std::vector<size_t> & lengths);

// Each syllable becomes its two or three letters.
std::vector<uint32_t> decompose_hangul(const std::vector<uint32_t> & characters);

}  // namespace hooks
}  // namespace dspark
