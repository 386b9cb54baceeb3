#include "rounds.h"

#include "../src/llama-ext.h"
#include "log.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <utility>

namespace dspark {

namespace {

// What the scheduler is told of tokens under simulated acceptance.
constexpr llama_token SIMULATED_RIGHT = 0;
constexpr llama_token SIMULATED_WRONG = 1;

constexpr char ORIGIN_LETTERS[N_ORIGINS + 1] = "dlmf";  // draft, lookup, memory, forced

constexpr int GPU_STEP = 16;  // tokens, up to which our GPU kernels give each the bits that it would get alone

double seconds_since(int64_t start_us) {
    return std::max<int64_t>(ggml_time_us() - start_us, 1) * 1e-6;
}

pass_kind pass_of(const draft_source * model) {
    return !model ? pass_kind::NO_MODEL : model->is_stepwise() ? pass_kind::ONE_TOKEN : pass_kind::WHOLE_DRAFT;
}

// --draft-length sets n_max for the model, and any other value is the user's cap on all sources.
int longest_proposal(const common_params_speculative & params) {
    const bool is_capped = !params.dspark.is_scheduled || params.draft.n_max != draft_params::LENGTH_MAX;
    return is_capped ? std::min(params.draft.n_max, MAX_DRAFT_LENGTH) : MAX_DRAFT_LENGTH;
}

}  // namespace

round_runner::round_runner(const common_params_speculative & params,
                           uint32_t                          n_seq,
                           std::unique_ptr<draft_source>     source) :
    settings(params.dspark),
    model(std::move(source)),
    had_model(model != nullptr),
    shortest(params.draft.n_min),
    model_length(std::min(params.draft.n_max, model ? model->max_length() : draft_params::LENGTH_MAX)),
    simulated_rates(common_speculative_synth_rates_resolve(&params, model_length)),
    longest(std::max(model_length, is_auto() && simulated_rates.empty() ? longest_proposal(params) : 0)),
    scheduler(model_length, pass_of(model.get())),
    sequences(n_seq) {
    std::ifstream file(std::filesystem::u8path(settings.costs_path));
    if (file && !scheduler.costs.read(file)) {
        LOG_WRN("the step costs in '%s' are unreadable; measuring them again\n", settings.costs_path.c_str());
    }
}

void round_runner::attach(const llama_context * target) {
    const llama_model * weights = llama_get_model(target);
    spelling.emplace(llama_model_get_vocab(weights));

    // a recurrent target keeps a state for each token that it may have to take back, and has only so many
    const bool is_recurrent = llama_model_is_recurrent(weights) || llama_model_is_hybrid(weights);
    const int  step         = is_recurrent ? 0 : llama_model_n_devices(weights) > 0 ? GPU_STEP : llama_n_batch(target);
    longest = std::max(model_length, std::min({ longest, step - 1, static_cast<int>(llama_n_batch(target)) - 1 }));
}

std::vector<bool> round_runner::generating() const {
    std::vector<bool> flags;
    for (const sequence & s : sequences) {
        flags.push_back(s.is_generating);
    }
    return flags;
}

void round_runner::begin(llama_seq_id seq) {
    sequences[seq].is_generating = true;
    sequences[seq].sources.reset();
}

void round_runner::end(llama_seq_id seq, llama_pos pos_end) {
    sequence & s = sequences[seq];
    if (!std::exchange(s.is_generating, false)) {
        return;
    }
    if (s.sources) {
        for (int i = 0; i < std::min<int>(s.verified.size(), pos_end - s.scored_to - 1); ++i) {
            s.sources->add(s.verified[i]);
        }
        s.sources->remember();
        s.sources.reset();
    }
    if (model && !model->end(seq, pos_end)) {
        give_up();
    }
    if (std::none_of(sequences.begin(), sequences.end(), [](const sequence & other) { return other.is_generating; })) {
        save_costs();
    }
}

void round_runner::give_up() {
    LOG_WRN("%s", "the draft failed to run; continuing without the draft\n");
    model.reset();
}

// Long steps pay by spreading the weights over many tokens, which several requests do as well.
int round_runner::longest_for(int n_requests) const {
    if (!is_auto()) {
        return std::min(settings.length, model_length);
    }
    return std::max(model_length, (longest + 1) / n_requests - 1);
}

// Takes in the tokens that the last round gave.
void round_runner::follow(llama_seq_id seq, const common_speculative_draft_params & request) {
    sequence &           s      = sequences[seq];
    const llama_tokens & before = *request.prompt;
    const int            n_new  = request.pos0 - std::exchange(s.scored_to, request.pos0);

    if (!s.sources || n_new < 1 || n_new > std::min<int>(longest, before.size()) + 1) {
        s.sources.emplace(s.facts, before, *spelling, memories[s.facts.owner], penalties);
        s.sources->add(request.id_last);
        scheduler.begin(seq);
    } else {
        for (int back = n_new - 1; back >= 0; --back) {
            const llama_token token = back > 0 ? before[before.size() - back] : request.id_last;
            s.sources->add(token);
            scheduler.score(seq, simulated_rates.empty() ? token : SIMULATED_RIGHT);
        }
    }
    s.sources->rules.begin_round();
}

// A fixed length and simulated acceptance are for measuring the model, which nothing must then stand in for.
free_sources round_runner::sources_for(llama_seq_id seq, const common_speculative_draft_params & request) {
    reply_sources & sources = *sequences[seq].sources;
    if (is_auto() && simulated_rates.empty()) {
        return sources.all(*request.prompt, request.id_last);
    }
    if (!had_model) {
        return sources.lookup_only(*request.prompt, request.id_last);
    }
    if (is_auto()) {
        // the search still takes its time
        sources.lookup_only(*request.prompt, request.id_last).guess[FROM_CONTEXT]({}, longest);
    }
    return {};
}

// Returns the number of passes.
int round_runner::run_model(std::vector<model_draft> & drafts, const round_offers & offers) {
    const int most_passes = std::min(longest_for(1), model->is_stepwise() ? model_length : 1);

    const auto can_grow = [&](const model_draft & draft) {
        return !model->is_stepwise() || (!draft.is_done && draft.joiner.has_room_at(draft.joiner.n_sure()));
    };
    const auto catch_up = [&](const model_draft & draft) {
        return model->catch_up(draft);
    };
    int pass = 0;
    for (; pass < most_passes && std::any_of(drafts.begin(), drafts.end(), can_grow) &&
           (!is_auto() || scheduler.wants_pass(offers, pass));
         ++pass) {
        const int64_t catch_up_started_us = ggml_time_us();
        const bool    is_ready            = pass > 0 || std::all_of(drafts.begin(), drafts.end(), catch_up);
        if (pass == 0 && is_auto()) {
            scheduler.record_catch_up(offers, seconds_since(catch_up_started_us));
        }
        const int64_t pass_started_us = ggml_time_us();
        if (!is_ready || !model->extend(drafts)) {
            give_up();
            break;
        }
        if (!std::all_of(drafts.begin(), drafts.end(), [](const model_draft & draft) { return draft.is_done; })) {
            scheduler.costs.record_pass(load, seconds_since(pass_started_us));
        }
    }
    return pass;
}

int round_runner::choose(const round_offers & offers) {
    if (!is_auto()) {
        return longest_for(load.n_requests);
    }
    if (simulated_rates.empty()) {
        return scheduler.choose(offers);
    }

    // The server accepts at random, whatever the tokens are, so the scheduler scores tokens that are right as often.
    round_offers simulated = offers;
    for (round_offer & offer : simulated) {
        const double luck = std::uniform_real_distribution<>()(simulated_luck);
        for (size_t i = 0; i < offer.proposal.size(); ++i) {
            proposal_place & place           = offer.proposal[i];
            place.guesses[place.taken].token = luck < simulated_rates[i] ? SIMULATED_RIGHT : SIMULATED_WRONG;
        }
    }
    return scheduler.choose(simulated);
}

void round_runner::hand_over(const model_draft & draft, const round_offer & offer, int allowed, int n_passes) {
    llama_tokens & tokens = sequences[draft.seq].verified;
    tokens                = draft.joiner.tokens_before(std::min<int>(offer.proposal.size(), allowed));

    // the row before it already shows whether the reply ends
    if (is_auto() && simulated_rates.empty() && !tokens.empty() && spelling->is_end(tokens.back())) {
        tokens.pop_back();
    }
    tokens.resize(static_cast<int>(tokens.size()) < shortest ? 0 : tokens.size());
    *draft.request->result = tokens;
    length                 = std::max<int>(length, tokens.size());

    std::string origins;
    for (const proposal_place & place : offer.proposal) {
        origins += ORIGIN_LETTERS[place.taken];
    }
    LOG_DBG("dspark round: seq %d, position %d, passes %d, sources '%s', verified %zu\n", draft.seq,
            draft.request->pos0 + 1, n_passes, origins.c_str(), tokens.size());
}

void round_runner::draft(draft_requests & requests) {
    round_offers offers;
    int64_t      depth = 0;
    for (llama_seq_id seq = 0; seq < static_cast<llama_seq_id>(requests.size()); ++seq) {
        if (requests[seq].drafting) {
            follow(seq, requests[seq]);
            offers.push_back({ seq, requests[seq].temp > 0.0f, {}, 0 });
            depth += requests[seq].pos0;
        }
    }
    if (offers.empty()) {
        return;
    }
    const std::vector<bool> flags = generating();
    load                          = { std::max<int>(offers.size(), std::count(flags.begin(), flags.end(), true)),
                                      static_cast<int>(depth / offers.size()) };

    const int                most = longest_for(load.n_requests);
    std::vector<model_draft> drafts;
    for (round_offer & offer : offers) {
        const common_speculative_draft_params & request = requests[offer.seq];

        const int room = request.n_max < 0 ? most : std::min(request.n_max, most);
        drafts.push_back({ offer.seq, &request, &sequences[offer.seq].sources->rules,
                           proposal_joiner(scheduler, offer, sources_for(offer.seq, request), room, is_auto()) });
        drafts.back().joiner.fill();
    }
    if (is_auto()) {
        scheduler.open(load, offers, most);
    }
    const int n_passes = model ? run_model(drafts, offers) : 0;
    const int allowed  = choose(offers);

    length = 0;
    for (size_t i = 0; i < offers.size(); ++i) {
        hand_over(drafts[i], offers[i], allowed, n_passes);
    }
    started_us = ggml_time_us();
}

void round_runner::process(const common_batch & ran) {
    // a step that also held a prompt, or drafts of several lengths, has no entry in the costs
    if (started_us != 0 && ran.size() == load.n_requests * (length + 1)) {
        scheduler.costs.record_step(load, length, seconds_since(started_us));
    }
    started_us = 0;

    if (model && ran.size() > 0 && !model->process(ran, generating())) {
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
