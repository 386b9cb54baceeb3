#include "rounds.h"

#include "log.h"
#include "sampling.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <utility>

namespace dspark {

namespace {

// What the scheduler is told of tokens under simulated acceptance.
constexpr llama_token SIMULATED_RIGHT = 0;
constexpr llama_token SIMULATED_WRONG = 1;

double seconds_since(int64_t start_us) {
    return std::max<int64_t>(ggml_time_us() - start_us, 1) * 1e-6;
}

pass_kind pass_of(const draft_source * model) {
    return !model ? pass_kind::NO_MODEL : model->is_stepwise() ? pass_kind::ONE_TOKEN : pass_kind::WHOLE_DRAFT;
}

}  // namespace

round_runner::round_runner(const common_params_speculative & params,
                           uint32_t                          n_seq,
                           std::unique_ptr<draft_source>     source) :
    settings(params.dspark),
    model(std::move(source)),
    shortest(params.draft.n_min),
    longest(std::min(params.draft.n_max, model ? model->max_length() : draft_params::LENGTH_MAX)),
    simulated_rates(common_speculative_synth_rates_resolve(&params, longest)),
    // a fixed length and simulated acceptance are for measuring the model, which lookup must then not stand in for
    offers_lookup(!model || (is_auto() && simulated_rates.empty())),
    scheduler(longest, pass_of(model.get())),
    sequences(n_seq),
    generating(n_seq),
    facts(n_seq) {
    std::ifstream file(std::filesystem::u8path(settings.costs_path));
    if (file && !scheduler.costs.read(file)) {
        LOG_WRN("the step costs in '%s' are unreadable; measuring them again\n", settings.costs_path.c_str());
    }
}

void round_runner::begin(llama_seq_id seq) {
    generating[seq] = true;
    sequences[seq]  = {};
}

void round_runner::end(llama_seq_id seq, llama_pos pos_end) {
    if (!generating[seq]) {
        return;
    }
    if (model && !model->end(seq, pos_end)) {
        give_up();
    }
    generating[seq] = false;
    if (std::count(generating.begin(), generating.end(), true) == 0) {
        save_costs();
    }
}

void round_runner::give_up() {
    LOG_WRN("%s", "the draft failed to run; continuing without the draft\n");
    model.reset();
}

// Tells the scheduler of the tokens that the last round gave.
void round_runner::score(llama_seq_id seq, const common_speculative_draft_params & request) {
    const llama_tokens & before    = *request.prompt;
    const llama_pos      scored_to = std::exchange(sequences[seq].scored_to, request.pos0);
    const int            n_new     = request.pos0 - scored_to;
    if (scored_to < 0 || n_new < 1 || n_new > std::min<int>(longest, before.size()) + 1) {
        return scheduler.begin(seq);
    }
    for (int back = n_new - 1; back >= 0; --back) {
        const llama_token token = back > 0 ? before[before.size() - back] : request.id_last;
        scheduler.score(seq, simulated_rates.empty() ? token : SIMULATED_RIGHT);
    }
}

void round_runner::run_model(std::vector<model_draft> & drafts, round_offers & offers) {
    const int n_tokens = is_auto() ? longest : std::min(settings.length, longest);
    const int n_passes = model->is_stepwise() ? n_tokens : std::min(n_tokens, 1);

    for (int pass = 0; pass < n_passes && (!is_auto() || scheduler.wants_pass(offers, pass)); ++pass) {
        const auto catch_up = [&](const model_draft & draft) {
            return model->catch_up(draft);
        };
        if (pass == 0) {
            const int64_t catch_up_started_us = ggml_time_us();
            if (!std::all_of(drafts.begin(), drafts.end(), catch_up)) {
                return give_up();
            }
            scheduler.record_catch_up(seconds_since(catch_up_started_us));
        }
        const int64_t pass_started_us = ggml_time_us();
        if (!model->extend(drafts, model->is_stepwise() ? pass + 1 : n_tokens)) {
            return give_up();
        }

        bool has_grown = false;
        for (size_t i = 0; i < drafts.size(); ++i) {
            has_grown |= static_cast<int>(drafts[i].proposal.tokens.size()) > pass;
            offers[i].proposals[FROM_MODEL] = drafts[i].proposal;
        }
        if (!has_grown) {
            return;
        }
        scheduler.costs.record_pass(load, seconds_since(pass_started_us));
    }
}

int round_runner::choose(round_offers & offers) {
    if (!is_auto()) {
        for (round_offer & offer : offers) {
            offer.chosen = offers_lookup ? FROM_LOOKUP : FROM_MODEL;
        }
        return std::min(settings.length, longest);
    }
    if (simulated_rates.empty()) {
        return scheduler.choose(offers);
    }

    // The server accepts at random, whatever the tokens are, so the scheduler scores tokens that are right as often.
    round_offers simulated = offers;
    for (round_offer & offer : simulated) {
        for (token_proposal & proposal : offer.proposals) {
            const double luck = std::uniform_real_distribution<>()(simulated_luck);
            for (size_t i = 0; i < proposal.tokens.size(); ++i) {
                proposal.tokens[i] = luck < simulated_rates[i] ? SIMULATED_RIGHT : SIMULATED_WRONG;
            }
        }
    }
    const int chosen_length = scheduler.choose(simulated);
    for (size_t i = 0; i < offers.size(); ++i) {
        offers[i].chosen = simulated[i].chosen;
    }
    return chosen_length;
}

void round_runner::draft(draft_requests & requests) {
    std::vector<model_draft> drafts;
    round_offers             offers;
    int64_t                  depth = 0;
    for (llama_seq_id seq = 0; seq < static_cast<llama_seq_id>(requests.size()); ++seq) {
        const common_speculative_draft_params & request = requests[seq];
        if (!request.drafting) {
            continue;
        }
        score(seq, request);
        drafts.push_back({ seq, &request, {}, common_sampler_get(facts[seq].sampler) });
        depth += request.pos0;

        round_offer & offer = offers.emplace_back();
        offer.seq           = seq;
        offer.is_sampled    = request.temp > 0.0f;
        if (offers_lookup || is_auto()) {
            // under simulated acceptance the search still takes its time
            const int      n_tokens = request.n_max < 0 ? longest : std::min(request.n_max, longest);
            token_proposal found    = sequences[seq].lookup.propose(*request.prompt, request.id_last, n_tokens);
            if (offers_lookup) {
                offer.proposals[FROM_LOOKUP] = std::move(found);
            }
        }
    }
    if (offers.empty()) {
        return;
    }
    load = { std::max<int>(offers.size(), std::count(generating.begin(), generating.end(), true)),
             static_cast<int>(depth / offers.size()) };

    if (is_auto()) {
        scheduler.open(load, offers);
    }
    if (model) {
        run_model(drafts, offers);
    }
    const int allowed = choose(offers);

    length = 0;
    for (size_t i = 0; i < offers.size(); ++i) {
        llama_tokens & result = *drafts[i].request->result;
        result                = offers[i].proposals[offers[i].chosen].tokens;
        const int n_tokens    = std::min<int>(result.size(), allowed);
        result.resize(n_tokens < shortest ? 0 : n_tokens);
        length = std::max<int>(length, result.size());

        if (model) {
            const llama_tokens & drafted = drafts[i].proposal.tokens;
            const auto           parting = std::mismatch(drafted.begin(), drafted.end(), result.begin(), result.end());
            model->keep(drafts[i], parting.first - drafted.begin());
        }
    }
    started_us = ggml_time_us();
}

void round_runner::process(const common_batch & ran) {
    // a step that also held a prompt, or drafts of several lengths, has no entry in the costs
    if (started_us != 0 && ran.size() == load.n_requests * (length + 1)) {
        scheduler.costs.record_step(load, length, seconds_since(started_us));
    }
    started_us = 0;

    if (model && ran.size() > 0 && !model->process(ran, generating)) {
        give_up();
    }
}

// Under another name first, as several servers may share the file. Losing it only means measuring again.
void round_runner::save_costs() const {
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

}  // namespace dspark
