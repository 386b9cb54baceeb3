// The token types of a BERT reranker, which tell its query from its document.
#include "dspark/hooks.h"
#include "models/models.h"

#include <algorithm>
#include <memory>
#include <vector>

namespace dspark {

// Type 0 up to and including a sequence's first separator, and 1 after it. A reranker reads each sequence in one batch.
class token_types_input : public llm_graph_input_i {
  public:
    token_types_input(ggml_tensor * types, llama_token separator) : types(types), separator(separator) {}

    void set_input(const llama_ubatch * ubatch) override {
        const auto sequence_of = [&](uint32_t i) {
            return ubatch->seq_idx[ubatch->seq_id[i][0]];
        };

        std::vector<llama_pos> query_ends(ubatch->n_seqs_unq, INT32_MAX);
        for (uint32_t i = 0; i < ubatch->n_tokens; ++i) {
            if (ubatch->token && ubatch->token[i] == separator) {
                query_ends[sequence_of(i)] = std::min(query_ends[sequence_of(i)], ubatch->pos[i]);
            }
        }
        std::vector<int32_t> values(ubatch->n_tokens);
        for (uint32_t i = 0; i < ubatch->n_tokens; ++i) {
            values[i] = ubatch->pos[i] > query_ends[sequence_of(i)];
        }
        ggml_backend_tensor_set(types, values.data(), 0, values.size() * sizeof(int32_t));
    }

  private:
    ggml_tensor *     types;
    const llama_token separator;
};

// Other models, RoBERTa's rerankers among them, take `first_row` for every token.
ggml_tensor * hooks::token_types(const llm_graph_context & graph, const llama_model & model, ggml_tensor * first_row) {
    if (graph.pooling_type != LLAMA_POOLING_TYPE_RANK || model.arch != LLM_ARCH_BERT || model.type_embd->ne[1] < 2 ||
        model.vocab.get_type() != LLAMA_VOCAB_TYPE_WPM) {
        return first_row;
    }
    ggml_tensor * types = ggml_new_tensor_1d(graph.ctx0, GGML_TYPE_I32, graph.n_tokens);
    ggml_set_input(types);
    graph.res->add_input(std::make_unique<token_types_input>(types, model.vocab.token_sep()));
    return ggml_get_rows(graph.ctx0, model.type_embd, types);
}

}  // namespace dspark
