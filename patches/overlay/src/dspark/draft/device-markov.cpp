// Puts the Markov chain into a draft's graph, where the device can run it.
#include "../ggml/src/dspark-gpu/shapes.h"
#include "../ggml/src/ggml-dspark-chain.h"
#include "heads.h"
#include "llama-context.h"
#include "llama-graph.h"
#include "llama-model.h"

#include <algorithm>

namespace dspark {

static_assert(sizeof(device_draw) == dspark_gpu::DRAW_FIELDS * sizeof(uint32_t));
static_assert(sizeof(device_pick) == dspark_gpu::PICK_FIELDS * sizeof(float));
static_assert(DEVICE_CANDIDATES == dspark_gpu::CHAIN_CANDIDATES);

namespace {

class chain_input : public llm_graph_input_i {
  public:
    chain_input(llm_graph_context & graph) :
        chain(*graph.cparams.dspark.markov),
        anchors(ggml_new_tensor_1d(graph.ctx0, GGML_TYPE_I32, graph.ubatch.n_seqs_unq)),
        draws(ggml_new_tensor_2d(graph.ctx0, GGML_TYPE_I32, dspark_gpu::DRAW_FIELDS, graph.n_tokens)) {
        ggml_set_input(anchors);
        ggml_set_input(draws);
    }

    void set_input(const llama_ubatch * ubatch) override {
        std::vector<llama_token> firsts;
        std::vector<device_draw> rows;
        while (rows.size() < ubatch->n_tokens) {
            const auto & own = chain.draws.at(ubatch->seq_id[rows.size()][0]);
            GGML_ASSERT(own.size() * ubatch->n_seqs_unq == ubatch->n_tokens);
            firsts.push_back(ubatch->token[rows.size()]);
            rows.insert(rows.end(), own.begin(), own.end());
        }
        ggml_backend_tensor_set(anchors, firsts.data(), 0, ggml_nbytes(anchors));
        ggml_backend_tensor_set(draws, rows.data(), 0, ggml_nbytes(draws));
    }

    // the batch's shape decides, and the caller has compared that
    bool can_reuse(const llm_graph_params &) override { return true; }

    const device_markov & chain;
    ggml_tensor *         anchors;
    ggml_tensor *         draws;
};

bool runs_chain(const draft_heads & heads) {
    ggml_backend_dev_t device = ggml_backend_buft_get_device(ggml_backend_buffer_get_type(heads.markov_out->buffer));
    if (!device || ggml_backend_buffer_is_host(heads.markov_out->buffer) ||
        ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU) {
        return false;
    }
    const ggml_context_ptr ctx(ggml_init({ 2 * ggml_tensor_overhead(), nullptr, true }));
    ggml_tensor *          logits = ggml_new_tensor_1d(ctx.get(), GGML_TYPE_F32, heads.markov_out->ne[1]);
    return ggml_backend_dev_supports_op(device, ggml_dspark_candidates(ctx.get(), logits, 1));
}

}  // namespace

std::shared_ptr<device_markov> markov_on_device(llama_context * draft, const draft_heads & heads) {
    auto & cparams = const_cast<llama_cparams &>(draft->get_cparams());
    if (runs_chain(heads)) {
        cparams.dspark.markov = std::make_shared<device_markov>(device_markov{ heads, {} });
    }
    return cparams.dspark.markov;
}

void hooks::build_device_markov(llm_graph_context & graph) {
    const int64_t n_seqs   = graph.ubatch.n_seqs_unq;
    // other batches only reserve memory
    const bool    is_round = graph.n_outputs == graph.n_tokens && graph.n_tokens % n_seqs == 0 &&
                             graph.n_tokens / n_seqs <= graph.hparams.dflash_block_size;
    if (!graph.cparams.dspark.markov || !is_round) {
        return;
    }
    auto                           input  = std::make_unique<chain_input>(graph);
    const draft_heads &            heads  = input->chain.heads;
    const ggml_dspark_chain_inputs inputs = { graph.res->t_logits, graph.res->t_h_nextn, heads.markov_in,
                                              heads.markov_out,    heads.confidence,     input->anchors,
                                              input->draws };

    graph.res->t_h_nextn = ggml_dspark_chain(graph.ctx0, &inputs);
    graph.res->t_logits  = nullptr;
    graph.res->add_input(std::move(input));
    ggml_set_output(graph.res->t_h_nextn->view_src);
    ggml_build_forward_expand(graph.gf, graph.res->t_h_nextn);
}

}  // namespace dspark
