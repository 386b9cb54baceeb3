#include "dspark-rounds.h"

#include "log.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <random>

static double seconds_since(int64_t start_us) {
    return std::max<int64_t>(ggml_time_us() - start_us, 1) * 1e-6;
}

dspark_rounds::dspark_rounds(const common_params_speculative & params,
                             int                               max_length,
                             uint32_t                          n_seq,
                             bool                              is_draft_free) :
    settings(params.dspark),
    shortest(params.draft.n_min),
    longest(std::min(params.draft.n_max, max_length)),
    scheduler(longest, is_draft_free),
    generating(n_seq) {
    std::ifstream file(std::filesystem::u8path(settings.costs_path));
    if (file && !scheduler.costs.read(file)) {
        LOG_WRN("the step costs in '%s' are unreadable; measuring them again\n", settings.costs_path.c_str());
    }
}

void dspark_rounds::end(llama_seq_id seq) {
    const bool was_generating = generating[seq];
    generating[seq]           = false;
    if (was_generating && std::count(generating.begin(), generating.end(), true) == 0) {
        save_costs();
    }
}

int dspark_rounds::open(const dspark_requests & requests) {
    if (is_auto() && !current.proposals.empty()) {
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
    if (current.seqs.empty()) {
        return 0;
    }
    current.load = { std::max<int>(current.seqs.size(), std::count(generating.begin(), generating.end(), true)),
                     static_cast<int>(depth / current.seqs.size()) };

    return is_auto() ? scheduler.plan(current.load) : std::min(settings.length, longest);
}

void dspark_rounds::propose(dspark_requests &            requests,
                            std::vector<dspark_proposal> proposals,
                            int64_t                      draft_started_us) {
    scheduler.costs.record_draft(current.load, seconds_since(draft_started_us));
    current.proposals = std::move(proposals);
    current.length    = is_auto() ? scheduler.choose(current.proposals) : std::min(settings.length, longest);

    for (llama_seq_id seq : current.seqs) {
        llama_tokens & tokens = *requests[seq].result;
        const int      length = std::min<int>(tokens.size(), current.length);
        tokens.resize(length < shortest ? 0 : length);
    }
}

void dspark_rounds::end_step(const common_batch & ran) {
    // a step that also held a prompt, or drafts of several lengths, has no entry in the costs
    if (current.started_us != 0 && ran.size() == current.load.n_requests * (current.length + 1)) {
        scheduler.costs.record_step(current.load, current.length, seconds_since(current.started_us));
    }
    current.started_us = 0;
}

dspark_proposal * dspark_rounds::proposal_of(llama_seq_id seq) {
    const size_t index = std::find(current.seqs.begin(), current.seqs.end(), seq) - current.seqs.begin();
    return index < current.proposals.size() ? &current.proposals[index] : nullptr;
}

void dspark_rounds::accept(llama_seq_id seq, int n_accepted) {
    if (dspark_proposal * proposal = proposal_of(seq)) {
        proposal->n_verified = std::min<int>(proposal->evidence.size(), current.length);
        proposal->n_accepted = std::min(n_accepted, proposal->n_verified);
    }
}

void dspark_rounds::score_first(llama_seq_id seq, bool was_right) {
    dspark_proposal * proposal = proposal_of(seq);
    if (proposal && proposal->n_verified == 0 && !proposal->evidence.empty()) {
        proposal->n_verified = 1;
        proposal->n_accepted = was_right;
    }
}

// Under another name first, as several servers may share the file. Losing it only means measuring again.
void dspark_rounds::save_costs() const {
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
