#include "heads.h"

#include "llama-context.h"
#include "llama-impl.h"
#include "models/models.h"

namespace dspark {

bool is_plain_draft(const llama_model * model) {
    if (model->arch != LLM_ARCH_DFLASH) {
        return false;
    }
    const auto & draft   = static_cast<const llama_model_dflash &>(*model);
    const auto   anchor  = draft.gguf_kv.find("dflash.sample_from_anchor");
    const bool   is_flat = !draft.dspark_joint_proj && !draft.dspark_markov_w2_s && !draft.d2t;

    return draft.variant == llama_model_dflash::VARIANT_DSPARK && draft.backbone == llama_model_dflash::BACKBONE_BASE &&
           is_flat && draft.hparams.swa_type == LLAMA_SWA_TYPE_NONE && draft.hparams.n_pos_per_embd() == 1 &&
           draft.hparams.dflash_block_size >= 1 && draft.hparams.dflash_block_size <= 16 &&
           (anchor == draft.gguf_kv.end() || anchor->second == "true");
}

std::string draft_misfit(const llama_model * draft, const llama_model * target) {
    if (draft->arch != LLM_ARCH_DFLASH) {
        return "";
    }
    if (draft->hparams.n_embd != target->hparams.n_embd) {
        return format("its width is %u, the target's %u", draft->hparams.n_embd, target->hparams.n_embd);
    }
    if (draft->vocab.n_tokens() != target->vocab.n_tokens()) {
        return format("its vocabulary has %u tokens, the target's %u", draft->vocab.n_tokens(),
                      target->vocab.n_tokens());
    }
    for (int32_t layer : draft->target_layer_ids) {
        if (layer < 0 || layer > static_cast<int32_t>(target->hparams.n_layer())) {
            return format("it reads layer %d, and the target has %u", layer, target->hparams.n_layer());
        }
    }
    return "";
}

draft_heads take_heads(llama_context * draft) {
    llama_model &     model = const_cast<llama_model &>(draft->get_model());
    const draft_heads heads = { model.dspark_markov_w1, model.dspark_markov_w2, model.dspark_conf_proj,
                                model.dspark_conf_proj_b };
    model.dspark_markov_w1  = nullptr;
    draft->set_embeddings_nextn(true, true);
    return heads;
}

}  // namespace dspark
