#include "block-drafter.h"

#include "log.h"

#include <algorithm>
#include <cmath>

namespace dspark {

namespace {

constexpr llama_pos MAX_WAITING = 64;

std::string metadata(const llama_model * model, const char * key) {
    char text[256] = {};
    llama_model_meta_val_str(model, key, text, sizeof(text));
    return text;
}

int block_size_of(const llama_model * draft) {
    return std::stoi(metadata(draft, "dflash.block_size"));
}

}  // namespace

bool block_drafter::prepare(const common_params_speculative & params,
                            const llama_model *               draft,
                            const llama_model *               target,
                            llama_context_params &            context_params) {
    const std::string misfit = draft_misfit(draft, target);
    if (!misfit.empty()) {
        LOG_ERR("the draft '%s' was not made for the target '%s': %s\n", metadata(draft, "general.name").c_str(),
                metadata(target, "general.name").c_str(), misfit.c_str());
        return false;
    }
    if (is_plain_draft(draft)) {
        // the server allows for the longest draft, which may be shorter than the block
        context_params.n_outputs_max =
            std::max<uint32_t>(context_params.n_outputs_max, context_params.n_seq_max * block_size_of(draft));
        feature_cache::size(context_params, params.dspark.window);
    }
    return true;
}

block_drafter::block_drafter(const common_params_speculative & params, uint32_t n_seq) :
    block_size(block_size_of(llama_get_model(params.draft.ctx_dft))),
    min_confidence(params.draft.p_min),
    ctx(params.draft.ctx_dft),
    chain(ctx, params.dspark.candidates),
    context(params.draft.ctx_tgt, ctx, params.dspark.window, n_seq),
    batch(ctx) {
    llama_set_causal_attn(ctx, metadata(llama_get_model(ctx), "dflash.attention.causal") == "true");
}

bool block_drafter::process(const common_batch & ran, const std::vector<bool> & generating) {
    if (ran.has_token() == ran.has_embd()) {
        return true;
    }
    context.collect(ran);
    for (llama_seq_id seq = 0; seq < static_cast<llama_seq_id>(generating.size()); ++seq) {
        // a prompt goes in at once, as the server may copy or save the cache next
        const bool is_due = context.n_waiting(seq) > (generating[seq] ? MAX_WAITING : 0);
        if (is_due && !context.flush(seq, context.end(seq))) {
            return false;
        }
    }
    return true;
}

bool block_drafter::catch_up(const model_draft & draft) {
    return context.n_waiting(draft.seq) <= block_size + 1 || context.flush(draft.seq, draft.request->pos0);
}

// The rows of a block see each other, so all of them run however few tokens are wanted, as they did in training.
bool block_drafter::extend(std::vector<model_draft> & drafts, int n_tokens) {
    const llama_token mask = llama_vocab_mask(llama_model_get_vocab(llama_get_model(ctx)));

    batch.clear();
    for (const auto & [seq, request, proposal, sampler] : drafts) {
        if (!context.flush(seq, request->pos0)) {
            return false;
        }
        chain.announce(seq, block_size, next_draw(sampler));
        for (int row = 0; row < block_size; ++row) {
            batch.add(row == 0 ? request->id_last : mask, request->pos0 + row, seq, true);
        }
    }
    if (llama_process(ctx, LLAMA_PROCESS_TYPE_DECODE, batch.get()) != 0) {
        return false;
    }

    int first_row = 0;
    for (auto & [seq, request, proposal, sampler] : drafts) {
        draw_settings draw     = next_draw(sampler);
        llama_token   previous = request->id_last;

        for (int row = 0; row < n_tokens && (request->n_max < 0 || row < request->n_max); ++row, ++draw.position) {
            const auto [token, evidence] = chain.next(previous, first_row + row, draw);
            if (token == LLAMA_TOKEN_NULL) {
                return false;
            }
            if (1.0f / (1.0f + std::exp(-evidence.confidence)) < min_confidence) {
                break;
            }
            LOG_DBG("dspark draft: seq %d, position %d, token %d, confidence %.4f, margin %.4f\n", seq,
                    request->pos0 + row + 1, token, evidence.confidence, evidence.margin);
            proposal.tokens.push_back(token);
            proposal.evidence.push_back(evidence);
            previous = token;
        }
        first_row += block_size;
    }
    return true;
}

}  // namespace dspark
