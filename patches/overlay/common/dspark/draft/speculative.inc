// Our rounds as one of llama.cpp's kinds of draft. Included by speculative.cpp, to which their base class is private.
#include "block-drafter.h"
#include "rounds.h"
#include "small-model.h"

namespace dspark {

namespace {

struct scheduled_draft final : public common_speculative_impl {
    round_runner rounds;

    scheduled_draft(common_speculative_type           type,
                    const common_params_speculative & params,
                    uint32_t                          n_seq,
                    std::unique_ptr<draft_source>     model) :
        common_speculative_impl(type, n_seq, 0),
        rounds(params, n_seq, std::move(model)) {
        n_max = rounds.max_length();
    }

    void begin(llama_seq_id seq_id, const llama_tokens &) override { rounds.begin(seq_id); }

    bool process(const common_batch & batch) override {
        rounds.process(batch);
        return true;
    }

    void draft(common_speculative_draft_params_vec & dparams) override { rounds.draft(dparams); }

    // the next round's text shows what was accepted, and more
    void accept(llama_seq_id, uint16_t, bool) override {}
};

// The rows of logits that a target needs, if its draft model writes `n_draft` tokens.
int64_t outputs_per_request(int32_t n_draft) {
    return 1 + (n_draft > 0 ? std::max(n_draft, MAX_DRAFT_LENGTH) : 0);
}

// Requests that run at once share the length of one long step.
int64_t outputs_in_all(int64_t n_requests, int32_t n_draft) {
    return std::max(n_requests * (1 + std::max(0, n_draft)), outputs_per_request(n_draft) + n_requests - 1);
}

// Null for a kind of draft that keeps llama.cpp's own path.
std::unique_ptr<common_speculative_impl> make_scheduled_draft(common_speculative_type           type,
                                                              const common_params_speculative & params,
                                                              uint32_t                          n_seq) {
    const bool is_block = type == COMMON_SPECULATIVE_TYPE_DRAFT_DSPARK || type == COMMON_SPECULATIVE_TYPE_DRAFT_DFLASH;
    if (is_block && is_plain_draft(llama_get_model(params.draft.ctx_dft))) {
        return std::make_unique<scheduled_draft>(COMMON_SPECULATIVE_TYPE_DRAFT_DSPARK, params, n_seq,
                                                 std::make_unique<block_drafter>(params, n_seq));
    }
    if (type == COMMON_SPECULATIVE_TYPE_DRAFT_SIMPLE && small_model::is_wanted(params)) {
        return std::make_unique<scheduled_draft>(type, params, n_seq, std::make_unique<small_model>(params, n_seq));
    }
    if (type == COMMON_SPECULATIVE_TYPE_NGRAM_SIMPLE && params.dspark.is_scheduled) {
        return std::make_unique<scheduled_draft>(type, params, n_seq, nullptr);
    }
    return nullptr;
}

}  // namespace

std::vector<round_runner *> hooks::runners_of(common_speculative * speculative) {
    std::vector<round_runner *> runners;
    for (size_t i = 0; speculative && i < speculative->impls.size(); ++i) {
        if (auto * ours = dynamic_cast<scheduled_draft *>(speculative->impls[i].get())) {
            runners.push_back(&ours->rounds);
        }
    }
    return runners;
}

}  // namespace dspark
