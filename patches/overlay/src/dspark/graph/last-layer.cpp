// The end of a Llama target's graph, when a draft reads the output of its last layer.
#include "dspark/hooks.h"
#include "models/models.h"

namespace dspark::hooks {

bool is_last_layer_read(const llm_graph_context & graph) {
    const auto & is_read = graph.cparams.embeddings_layer_inp;
    return static_cast<size_t>(graph.n_layer) < is_read.size() && is_read[graph.n_layer];
}

// The draft needs that layer for every token of a prompt, where otherwise only the rows with logits pass through its
// feed-forward block. A GPU rounds a few rows differently from many, so those rows are computed again on their own, and
// the logits are the same as without a draft.
ggml_tensor * after_layer(const llm_graph_context & graph,
                          const llama_model &       model,
                          int                       il,
                          ggml_tensor *             output,
                          ggml_tensor *             ffn_inp,
                          ggml_tensor *             out_ids) {
    if (il != graph.n_layer - 1 || !is_last_layer_read(graph)) {
        return output;
    }
    graph.res->t_layer_inp[graph.n_layer] = output;

    const llama_layer & last = model.layers[il];
    if (!out_ids || graph.n_outputs >= graph.n_tokens || last.ffn_gate_inp) {
        return out_ids ? ggml_get_rows(graph.ctx0, output, out_ids) : output;
    }
    ggml_build_forward_expand(graph.gf, output);

    ggml_tensor * rows   = ggml_get_rows(graph.ctx0, ffn_inp, out_ids);
    ggml_tensor * normed = graph.build_norm(rows, last.ffn_norm, nullptr, LLM_NORM_RMS, il);
    ggml_tensor * ffn    = graph.build_ffn(normed, last.ffn_up, last.ffn_up_b, last.ffn_up_s, last.ffn_gate,
                                           last.ffn_gate_b, last.ffn_gate_s, last.ffn_down, last.ffn_down_b,
                                           last.ffn_down_s, nullptr, LLM_FFN_SILU, LLM_FFN_PAR, il);
    return graph.build_cvec(ggml_add(graph.ctx0, ffn, rows), il);
}

}  // namespace dspark::hooks
