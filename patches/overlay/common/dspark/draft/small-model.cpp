#include "small-model.h"

#include "log.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

namespace dspark {

namespace {

// The tokens that one round can leave behind. They join the next pass, which they make hardly slower.
constexpr llama_pos MAX_BEHIND = draft_params::LENGTH_MAX + 1;

constexpr llama_token FIRST_COMPARED = 5;  // models of one family rename the control tokens before it
constexpr int         MAX_PADDING    = 128;

std::string name_of(const llama_model * model) {
    char name[256] = {};
    llama_model_meta_val_str(model, "general.name", name, sizeof(name));
    return name;
}

int vocab_size(const llama_context * ctx) {
    return llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(ctx)));
}

// As llama.cpp's own check, but the draft is given the target's tokens, so its rules for BOS and EOS do not matter.
bool is_same_vocab(const llama_vocab * a, const llama_vocab * b) {
    const int n_common = std::min(llama_vocab_n_tokens(a), llama_vocab_n_tokens(b));
    for (llama_token token = FIRST_COMPARED; token < n_common; ++token) {
        if (std::strcmp(llama_vocab_get_text(a, token), llama_vocab_get_text(b, token)) != 0) {
            return false;
        }
    }
    return std::abs(llama_vocab_n_tokens(a) - llama_vocab_n_tokens(b)) <= MAX_PADDING;
}

// False if it has an image or a sound in it.
bool is_text(const model_draft & draft) {
    return static_cast<llama_pos>(draft.request->prompt->size()) == draft.request->pos0;
}

}  // namespace

bool small_model::is_wanted(const common_params_speculative & params) {
    if (!params.dspark.is_scheduled || !params.draft.ctx_dft) {
        return false;
    }
    const llama_model * model = llama_get_model(params.draft.ctx_dft);
    return !llama_model_is_recurrent(model) && !llama_model_is_hybrid(model);
}

small_model::small_model(const common_params_speculative & params, uint32_t /*n_seq*/) :
    ctx(params.draft.ctx_dft),
    batch(ctx),
    n_vocab(std::min(vocab_size(ctx), vocab_size(params.draft.ctx_tgt))),
    min_confidence(params.draft.p_min) {
    const llama_model * target = llama_get_model(params.draft.ctx_tgt);
    const llama_model * draft  = llama_get_model(ctx);
    if (!is_same_vocab(llama_model_get_vocab(target), llama_model_get_vocab(draft))) {
        throw std::runtime_error("the draft '" + name_of(draft) + "' has another vocabulary than the target '" +
                                 name_of(target) + "'");
    }
}

llama_pos small_model::cached_to(llama_seq_id seq) const {
    return llama_memory_seq_pos_max(llama_get_memory(ctx), seq) + 1;
}

// The target's vocabulary may be padded with a few tokens that the draft lacks.
int small_model::add(llama_token token, llama_pos pos, llama_seq_id seq, bool is_output) {
    return batch.add(token < n_vocab ? token : 0, pos, seq, is_output);
}

// The tokens that the cache lacks before `end`, which may lie within the proposal.
void small_model::add_up_to(const model_draft & draft, llama_pos end) {
    const llama_pos  last     = draft.request->pos0;
    const token_list proposed = draft.joiner.tokens_before(std::max(0, end - last - 1));
    for (llama_pos pos = cached_to(draft.seq); pos < end; ++pos) {
        add(pos < last  ? (*draft.request->prompt)[pos] :
            pos == last ? draft.request->id_last :
                          proposed[pos - last - 1],
            pos, draft.seq, false);
    }
}

// For a batch without outputs, of any size.
bool small_model::run() {
    const int32_t n_batch = llama_n_batch(ctx);
    for (int32_t first = 0; first < batch.size(); first += n_batch) {
        auto * part = batch.get_sub_batch(first, std::min(n_batch, batch.size() - first));
        if (llama_process(ctx, LLAMA_PROCESS_TYPE_DECODE, part) != 0) {
            return false;
        }
    }
    return true;
}

// A prompt goes in at once, as the server may copy or save the cache next.
bool small_model::process(const common_batch & ran, const std::vector<bool> & generating) {
    std::vector<llama_pos> next(generating.size());
    for (size_t seq = 0; seq < next.size(); ++seq) {
        next[seq] = generating[seq] ? -1 : cached_to(seq);
    }
    batch.clear();
    for (const common_batch::token & token : ran.tokens) {
        const bool is_known = token.id != LLAMA_TOKEN_NULL && static_cast<size_t>(token.seq_id) < next.size();
        if (is_known && token.pos[0] == next[token.seq_id]) {
            add(token.id, next[token.seq_id]++, token.seq_id, false);
        }
    }
    return run();
}

bool small_model::catch_up(const model_draft & draft) {
    llama_memory_seq_rm(llama_get_memory(ctx), draft.seq, draft.request->pos0, -1);

    batch.clear();
    if (is_text(draft) && draft.request->pos0 - cached_to(draft.seq) > MAX_BEHIND) {
        add_up_to(draft, draft.request->pos0);
    }
    const bool ok = run();
    llama_synchronize(ctx);  // or a GPU would do this work within the timed pass
    return ok;
}

bool small_model::pick_token(model_draft & draft, int row) {
    const int        position = draft.joiner.n_sure();
    const float *    logits   = llama_get_logits_ith(ctx, row);
    const draw_guess guess    = draft.rules->guess(draft.joiner.tokens_before(position), logits, n_vocab);
    if (guess.token == LLAMA_TOKEN_NULL || 1.0f / (1.0f + std::exp(-guess.margin)) < min_confidence) {
        draft.is_done = true;
        return std::any_of(logits, logits + n_vocab, [](float logit) { return std::isfinite(logit); });
    }
    // it has no confidence head, and a whole model's margin is as good as one
    LOG_DBG("dspark draft: seq %d, position %d, token %d, confidence %.4f, margin 0\n", draft.seq,
            draft.request->pos0 + position + 1, guess.token, guess.margin);
    draft.joiner.weigh(position, {
                                     guess.token, { guess.margin, 0.0f }
    });
    draft.joiner.fill();
    return true;
}

// Sure tokens from other sources go in with the pass that follows them.
bool small_model::extend(std::vector<model_draft> & drafts) {
    const auto output_of = [](const model_draft & draft) {
        return draft.request->pos0 + draft.joiner.n_sure();
    };
    std::vector<model_draft *> going;
    int64_t                    n_tokens = 0;
    for (model_draft & draft : drafts) {
        draft.is_done |= !is_text(draft) || !draft.joiner.has_room_at(draft.joiner.n_sure());
        if (!draft.is_done) {
            going.push_back(&draft);
            n_tokens += output_of(draft) + 1 - cached_to(draft.seq);
        }
    }
    if (going.empty()) {
        return true;
    }
    if (n_tokens > llama_n_batch(ctx)) {
        batch.clear();
        for (const model_draft * draft : going) {
            add_up_to(*draft, output_of(*draft));
        }
        if (!run()) {
            return false;
        }
    }

    std::vector<int> rows;
    batch.clear();
    for (const model_draft * draft : going) {
        const token_list sure = draft->joiner.tokens_before(draft->joiner.n_sure());
        add_up_to(*draft, output_of(*draft));
        rows.push_back(add(sure.empty() ? draft->request->id_last : sure.back(), output_of(*draft), draft->seq, true));
    }
    bool ok = llama_process(ctx, LLAMA_PROCESS_TYPE_DECODE, batch.get()) == 0;
    for (size_t i = 0; ok && i < going.size(); ++i) {
        ok = pick_token(*going[i], rows[i]);
    }
    return ok;
}

}  // namespace dspark
