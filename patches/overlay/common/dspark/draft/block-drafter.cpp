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

// A row follows the token that was taken before it, which may be another source's.
bool block_drafter::pick_tokens(model_draft & draft, int first_row) {
    for (int row = 0; row < block_size && draft.joiner.has_room_at(row); ++row) {
        const token_list proposed = draft.joiner.tokens_before(row);

        const std::optional<token_guess> guess =
            chain.next(row == 0 ? draft.request->id_last : proposed.back(), first_row + row, *draft.rules, proposed);
        if (!guess) {
            return false;
        }
        if (guess->token == NO_TOKEN || 1.0f / (1.0f + std::exp(-guess->evidence.confidence)) < min_confidence) {
            draft.joiner.fill();
            continue;
        }
        LOG_DBG("dspark draft: seq %d, position %d, token %d, confidence %.4f, margin %.4f\n", draft.seq,
                draft.request->pos0 + row + 1, guess->token, guess->evidence.confidence, guess->evidence.margin);
        draft.joiner.weigh(row, *guess);
    }
    draft.joiner.fill();
    return true;
}

// The rows of a block see each other, so all of them run however few tokens are wanted, as they did in training.
bool block_drafter::extend(std::vector<model_draft> & drafts) {
    const llama_token mask = llama_vocab_mask(llama_model_get_vocab(llama_get_model(ctx)));

    batch.clear();
    for (const model_draft & draft : drafts) {
        if (!context.flush(draft.seq, draft.request->pos0)) {
            return false;
        }
        chain.announce(draft.seq, block_size, draft.rules->draw_after({}));
        for (int row = 0; row < block_size; ++row) {
            batch.add(row == 0 ? draft.request->id_last : mask, draft.request->pos0 + row, draft.seq, true);
        }
    }
    if (llama_process(ctx, LLAMA_PROCESS_TYPE_DECODE, batch.get()) != 0) {
        return false;
    }
    for (size_t i = 0; i < drafts.size(); ++i) {
        if (!pick_tokens(drafts[i], i * block_size)) {
            return false;
        }
    }
    return true;
}

}  // namespace dspark
