#include "dspark-drafter.h"

#include "log.h"

#include <algorithm>
#include <cmath>

namespace {

constexpr llama_pos MAX_WAITING = 64;

std::string metadata(const llama_model * model, const char * key) {
    char text[256] = {};
    llama_model_meta_val_str(model, key, text, sizeof(text));
    return text;
}

}  // namespace

bool dspark_drafter::prepare(const common_params_speculative & params,
                             const llama_model *               draft,
                             const llama_model *               target,
                             llama_context_params &            context_params) {
    const std::string misfit = llama_dspark_misfit(draft, target);
    if (!misfit.empty()) {
        LOG_ERR("the draft '%s' was not made for the target '%s': %s\n", metadata(draft, "general.name").c_str(),
                metadata(target, "general.name").c_str(), misfit.c_str());
        return false;
    }
    if (llama_dspark_is_plain(draft)) {
        dspark_context::size(context_params, params.dspark.window);
    }
    return true;
}

dspark_drafter::dspark_drafter(const common_params_speculative & params, uint32_t n_seq) :
    rounds(params,
           std::stoi(metadata(llama_get_model(params.draft.ctx_dft), "dflash.block_size")),
           n_seq,
           /*is_draft_free =*/false),
    n_seq(n_seq),
    min_confidence(params.draft.p_min),
    ctx(params.draft.ctx_dft),
    chain(ctx, params.dspark.candidates),
    context(params.draft.ctx_tgt, ctx, params.dspark.window, n_seq),
    batch(ctx) {
    llama_set_causal_attn(ctx, metadata(llama_get_model(ctx), "dflash.attention.causal") == "true");
}

void dspark_drafter::give_up() {
    LOG_WRN("%s", "the draft failed to run; continuing without the draft\n");
    has_failed = true;
}

std::vector<dspark_proposal> dspark_drafter::propose(dspark_requests & requests, int n_rows) {
    const llama_token mask = llama_vocab_mask(llama_model_get_vocab(llama_get_model(ctx)));

    batch.clear();
    for (llama_seq_id seq : rounds.seqs()) {
        if (!context.flush(seq, requests[seq].pos0)) {
            return {};
        }
        chain.announce(seq, n_rows, dspark_sampler_next_draw(requests[seq].sampler));
        for (int row = 0; row < n_rows; ++row) {
            batch.add(row == 0 ? requests[seq].id_last : mask, requests[seq].pos0 + row, seq, true);
        }
    }
    if (llama_process(ctx, LLAMA_PROCESS_TYPE_DECODE, batch.get()) != 0) {
        return {};
    }

    std::vector<dspark_proposal> proposals;
    int                          first_row = 0;
    for (llama_seq_id seq : rounds.seqs()) {
        common_speculative_draft_params & request  = requests[seq];
        dspark_proposal &                 proposal = proposals.emplace_back();
        dspark_draw                       draw     = dspark_sampler_next_draw(request.sampler);
        llama_token                       previous = request.id_last;

        proposal.is_sampled = draw.temperature > 0.0f;
        for (int row = 0; row < n_rows && (request.n_max < 0 || row < request.n_max); ++row, ++draw.position) {
            const auto [token, evidence] = chain.next(previous, first_row + row, draw);
            if (token == LLAMA_TOKEN_NULL) {
                return {};
            }
            if (1.0f / (1.0f + std::exp(-evidence.confidence)) < min_confidence) {
                break;
            }
            LOG_DBG("dspark draft: seq %d, position %d, token %d, confidence %.4f, margin %.4f\n", seq,
                    request.pos0 + row + 1, token, evidence.confidence, evidence.margin);
            request.result->push_back(token);
            proposal.evidence.push_back(evidence);
            previous = token;
        }
        first_row += n_rows;
    }
    return proposals;
}

void dspark_drafter::draft(dspark_requests & requests) {
    const int n_rows = rounds.open(requests);
    if (n_rows > 0 && !has_failed) {
        // catching up after a rest is no part of what a round costs
        for (llama_seq_id seq : rounds.seqs()) {
            if (context.n_waiting(seq) > rounds.max_length() + 1 && !context.flush(seq, requests[seq].pos0)) {
                return give_up();
            }
        }
        const int64_t started_us = ggml_time_us();
        auto          proposals  = propose(requests, n_rows);
        if (proposals.empty()) {
            for (llama_seq_id seq : rounds.seqs()) {
                requests[seq].result->clear();
            }
            return give_up();
        }
        rounds.propose(requests, std::move(proposals), started_us);
    }
    rounds.start_step();
}

void dspark_drafter::process(const common_batch & ran) {
    rounds.end_step(ran);
    if (has_failed || ran.size() == 0 || ran.has_token() == ran.has_embd()) {
        return;
    }

    context.collect(ran);
    for (llama_seq_id seq = 0; seq < n_seq; ++seq) {
        // a prompt goes in at once, as the server may copy or save the cache next
        const bool is_due = context.n_waiting(seq) > (rounds.is_generating(seq) ? MAX_WAITING : 0);
        if (is_due && !context.flush(seq, context.end(seq))) {
            return give_up();
        }
    }
}

void dspark_drafter::end(llama_seq_id seq, llama_pos pos_end) {
    if (rounds.is_generating(seq) && !has_failed && !context.flush(seq, pos_end)) {
        give_up();
    }
    rounds.end(seq);
}
