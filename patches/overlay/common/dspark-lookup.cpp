#include "dspark-lookup.h"

#include "ngram-map.h"

#include <algorithm>
#include <cmath>

// Drafts what followed the longest earlier match of the latest tokens. The longer it is, the likelier it goes on.
static dspark_proposal look_up(common_speculative_draft_params & request, int n_tokens) {
    dspark_proposal proposal;
    proposal.is_sampled = request.temp > 0.0f;

    llama_tokens & tokens = *request.result;
    for (uint16_t n_matched : { 7, 4, 2 }) {
        tokens = common_ngram_simple_draft({ n_matched, common_params_dspark::LENGTH_MAX }, *request.prompt,
                                           request.id_last);
        tokens.resize(
            std::min<int>({ static_cast<int>(tokens.size()), n_tokens, request.n_max < 0 ? n_tokens : request.n_max }));
        for (size_t i = 0; i < tokens.size(); ++i) {
            proposal.evidence.push_back({ 1.5f * (std::log(float(n_matched + i)) - 1.0f), n_matched - 4.0f });
        }
        if (!tokens.empty()) {
            break;
        }
    }
    return proposal;
}

dspark_lookup::dspark_lookup(const common_params_speculative & params, uint32_t n_seq) :
    rounds(params, common_params_dspark::LENGTH_MAX, n_seq, /*is_draft_free =*/true),
    first_guesses(n_seq) {}

void dspark_lookup::draft(dspark_requests & requests) {
    // plain steps show how good the guesses are, so no step is spent on probing
    for (llama_seq_id seq : rounds.seqs()) {
        if (requests[seq].drafting && requests[seq].pos0 == first_guesses[seq].pos) {
            rounds.score_first(seq, requests[seq].id_last == first_guesses[seq].token);
        }
    }

    if (const int n_tokens = rounds.open(requests)) {
        const int64_t                started_us = ggml_time_us();
        std::vector<dspark_proposal> proposals;
        for (llama_seq_id seq : rounds.seqs()) {
            proposals.push_back(look_up(requests[seq], n_tokens));
            const llama_tokens & tokens = *requests[seq].result;
            first_guesses[seq]          = tokens.empty() ? guess{} : guess{ requests[seq].pos0 + 1, tokens[0] };
        }
        rounds.propose(requests, std::move(proposals), started_us);
    }
    rounds.start_step();
}
