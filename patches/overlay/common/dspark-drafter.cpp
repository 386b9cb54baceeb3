#include "dspark-drafter.h"
#include "log.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <random>

namespace {

constexpr llama_pos MAX_WAITING = 64;

std::string metadata(const llama_model * model, const char * key) {
    char text[256] = {};
    llama_model_meta_val_str(model, key, text, sizeof(text));
    return text;
}

double seconds_since(int64_t start_us) {
    return (ggml_time_us() - start_us) * 1e-6;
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
    settings(params.dspark),
    min_confidence(params.draft.p_min),
    shortest(params.draft.n_min),
    ctx(params.draft.ctx_dft),
    longest(std::min(params.draft.n_max, std::stoi(metadata(llama_get_model(ctx), "dflash.block_size")))),
    chain(llama_dspark_take_heads(ctx), settings.candidates),
    context(params.draft.ctx_tgt, ctx, settings.window, n_seq),
    scheduler(longest),
    batch(ctx),
    is_generating(n_seq) {
    llama_set_causal_attn(ctx, metadata(llama_get_model(ctx), "dflash.attention.causal") == "true");

    std::ifstream file(std::filesystem::u8path(settings.costs_path));
    if (file && !scheduler.costs.read(file)) {
        LOG_WRN("the step costs in '%s' are unreadable; measuring them again\n", settings.costs_path.c_str());
    }
}

void dspark_drafter::give_up() {
    LOG_WRN("%s", "the draft failed to run; continuing without the draft\n");
    has_failed = true;
}

void dspark_drafter::begin(llama_seq_id seq) {
    is_generating[seq] = true;
}

bool dspark_drafter::propose(std::vector<common_speculative_draft_params> & requests, int n_rows) {
    const llama_token mask = llama_vocab_mask(llama_model_get_vocab(llama_get_model(ctx)));

    batch.clear();
    for (llama_seq_id seq : current.seqs) {
        if (!context.flush(seq, requests[seq].pos0)) {
            return false;
        }
        for (int row = 0; row < n_rows; ++row) {
            batch.add(row == 0 ? requests[seq].id_last : mask, requests[seq].pos0 + row, seq, true);
        }
    }
    if (llama_process(ctx, LLAMA_PROCESS_TYPE_DECODE, batch.get()) != 0) {
        return false;
    }

    int first_row = 0;
    for (llama_seq_id seq : current.seqs) {
        common_speculative_draft_params & request  = requests[seq];
        dspark_proposal &                 proposal = current.proposals.emplace_back();
        dspark_draw                       draw     = dspark_sampler_next_draw(request.sampler);
        llama_token                       previous = request.id_last;

        proposal.is_sampled = draw.temperature > 0.0f;
        for (int row = 0; row < n_rows && (request.n_max < 0 || row < request.n_max); ++row, ++draw.position) {
            const auto [token, evidence] = chain.next(previous, llama_get_logits_ith(ctx, first_row + row),
                                                      llama_get_embeddings_nextn_ith(ctx, first_row + row), draw);
            if (token == LLAMA_TOKEN_NULL) {
                return false;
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
    return true;
}

void dspark_drafter::draft(std::vector<common_speculative_draft_params> & requests) {
    const bool is_auto = settings.length == common_params_dspark::LENGTH_AUTO;
    if (is_auto && !current.proposals.empty()) {
        scheduler.finish(current.proposals);
    }

    current       = {};
    int64_t depth = 0;
    for (size_t seq = 0; seq < requests.size(); ++seq) {
        if (requests[seq].drafting) {
            current.seqs.push_back(seq);
            depth += requests[seq].pos0;
        }
    }
    if (has_failed || current.seqs.empty()) {
        return;
    }
    current.load = { std::max<int>(current.seqs.size(), std::count(is_generating.begin(), is_generating.end(), true)),
                     static_cast<int>(depth / current.seqs.size()) };

    const int n_rows = is_auto ? scheduler.plan(current.load) : std::min(settings.length, longest);
    if (n_rows > 0) {
        // catching up after a rest is no part of what a round costs
        bool ok = true;
        for (llama_seq_id seq : current.seqs) {
            ok = ok && (context.n_waiting(seq) <= longest + 1 || context.flush(seq, requests[seq].pos0));
        }
        const int64_t start_us = ggml_time_us();
        if (ok && propose(requests, n_rows)) {
            scheduler.costs.record_draft(current.load, seconds_since(start_us));
            current.length = is_auto ? scheduler.choose(current.proposals) : n_rows;
        } else {
            give_up();
            current.proposals.clear();
        }
        for (size_t i = 0; i < current.seqs.size(); ++i) {
            llama_tokens & tokens = *requests[current.seqs[i]].result;
            const int      length = std::min<int>(tokens.size(), current.length);
            tokens.resize(length < shortest ? 0 : length);
        }
    }
    current.started_us = ggml_time_us();
}

void dspark_drafter::process(const common_batch & ran) {
    // a step that also held a prompt, or drafts of several lengths, has no entry in the costs
    if (current.started_us != 0 && ran.size() == current.load.n_requests * (current.length + 1)) {
        scheduler.costs.record_step(current.load, current.length, seconds_since(current.started_us));
    }
    current.started_us = 0;
    if (has_failed || ran.size() == 0 || ran.has_token() == ran.has_embd()) {
        return;
    }

    context.collect(ran);
    for (llama_seq_id seq = 0; seq < static_cast<llama_seq_id>(is_generating.size()); ++seq) {
        // a prompt goes in at once, as the server may copy or save the cache next
        const bool is_due = context.n_waiting(seq) > (is_generating[seq] ? MAX_WAITING : 0);
        if (is_due && !context.flush(seq, context.end(seq))) {
            return give_up();
        }
    }
}

void dspark_drafter::accept(llama_seq_id seq, int n_accepted) {
    const size_t index = std::find(current.seqs.begin(), current.seqs.end(), seq) - current.seqs.begin();
    if (index < current.proposals.size()) {
        dspark_proposal & proposal = current.proposals[index];
        proposal.n_verified        = std::min<int>(proposal.evidence.size(), current.length);
        proposal.n_accepted        = std::min(n_accepted, proposal.n_verified);
    }
}

void dspark_drafter::end(llama_seq_id seq, llama_pos pos_end) {
    if (!is_generating[seq]) {
        return;
    }
    is_generating[seq] = false;
    if (!has_failed && !context.flush(seq, pos_end)) {
        give_up();
    }
    if (std::none_of(is_generating.begin(), is_generating.end(), [](bool busy) { return busy; })) {
        save_costs();
    }
}

// Under another name first, as several servers may share the file. Losing it only means measuring again.
void dspark_drafter::save_costs() const {
    if (settings.costs_path.empty()) {
        return;
    }
    const auto path    = std::filesystem::u8path(settings.costs_path);
    const auto partial = std::filesystem::u8path(settings.costs_path + "." + std::to_string(std::random_device{}()));

    std::ofstream file(partial);
    scheduler.costs.write(file);
    file.close();

    std::error_code ignored;
    if (file) {
        std::filesystem::rename(partial, path, ignored);
    }
    std::filesystem::remove(partial, ignored);
}
