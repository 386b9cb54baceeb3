#include "rules.h"

#include "../src/dspark/grammar/grammar-sampler.h"
#include "dspark/hooks.h"
#include "sampling.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string_view>

namespace dspark {

namespace {

constexpr size_t MOST_FAVOURED = 64;
constexpr int    MOST_LEAD     = 8;

void apply_to(llama_sampler * sampler, std::vector<llama_token_data> & candidates) {
    llama_token_data_array array = { candidates.data(), candidates.size(), -1, false };
    llama_sampler_apply(sampler, &array);
}

void drop_impossible(std::vector<llama_token_data> & candidates) {
    const auto is_impossible = [](const llama_token_data & candidate) {
        return !std::isfinite(candidate.logit);
    };
    candidates.erase(std::remove_if(candidates.begin(), candidates.end(), is_impossible), candidates.end());
}

}  // namespace

llama_sampler * draft_rules::follower::after(const tokens & proposed) {
    if (!copy || accepted.size() > proposed.size() || !std::equal(accepted.begin(), accepted.end(), proposed.begin())) {
        copy.reset(llama_sampler_clone(original));
        accepted.clear();
    }
    while (accepted.size() < proposed.size()) {
        accepted.push_back(proposed[accepted.size()]);
        llama_sampler_accept(copy.get(), accepted.back());
    }
    return copy.get();
}

draft_rules::draft_rules(common_sampler * sampler, const common_params_sampling & params, penalty_record & record) :
    sampler(sampler),
    record(record) {
    for (const llama_logit_bias & bias : params.logit_bias) {
        biases[bias.token] += bias.bias;
        if (bias.bias > 0.0f && favoured.size() < MOST_FAVOURED) {
            favoured.push_back(bias.token);
        }
    }
}

void draft_rules::note(llama_token token) {
    for (const trial & tried : trials) {
        if (tried.after == drawn) {
            const int lead   = record.full_lead + (token == tried.by_full) - (token == tried.by_half);
            record.full_lead = std::clamp(lead, -MOST_LEAD, MOST_LEAD);
        }
    }
    drawn.push_back(token);
}

void draft_rules::begin_round() {
    trials.clear();
    drawn.clear();
    penalties.clear();
    llama_sampler * chain = common_sampler_get(sampler);
    for (int i = 0; i < llama_sampler_chain_n(chain); ++i) {
        const llama_sampler *  link = llama_sampler_chain_get(chain, i);
        const std::string_view name = llama_sampler_name(link);
        if (name == "penalties" || name == "dry") {
            penalties.push_back({ link, nullptr, {} });
        }
    }

    const auto parts = hooks::parts_of(sampler);
    mirror.reset(parts.grammar && parts.is_grammar_due ? mirror_grammar(parts.grammar, mirror.get()) : nullptr);
    grammar = { mirror.get(), nullptr, {} };
}

draw_settings draft_rules::draw_after(const tokens & proposed) const {
    draw_settings draw = next_draw(common_sampler_get(sampler));
    draw.position += proposed.size();
    return draw;
}

// A grammar that fails here is left out for the round. The target's own will say why, if it ever gets there.
const llama_sampler * draft_rules::grammar_after(const tokens & proposed) {
    try {
        return grammar.original ? grammar.after(proposed) : nullptr;
    } catch (const std::invalid_argument &) {
        return grammar.original = nullptr;
    }
}

void draft_rules::keep_allowed(const tokens & proposed, std::vector<llama_token_data> & candidates) {
    try {
        if (grammar_after(proposed)) {
            apply_to(grammar.copy.get(), candidates);
        }
    } catch (const std::invalid_argument &) {
        grammar.original = nullptr;
    }
    drop_impossible(candidates);
}

bool draft_rules::allows(const tokens & proposed, llama_token token) {
    const auto                    bias = biases.find(token);
    std::vector<llama_token_data> one  = {
        { token, bias != biases.end() && bias->second == -INFINITY ? -INFINITY : 0.0f, 0.0f }
    };
    keep_allowed(proposed, one);
    return !one.empty();
}

// A bias may lift any token. Without all logits, one that is not among the candidates counts as the worst of them.
void draft_rules::add_favoured(std::vector<llama_token_data> & candidates, const float * logits, int n_vocab) const {
    for (const llama_token token : favoured) {
        float lowest    = INFINITY;
        bool  is_listed = false;
        for (const llama_token_data & candidate : candidates) {
            lowest = std::min(lowest, candidate.logit);
            is_listed |= candidate.id == token;
        }
        if (!is_listed && token >= 0 && (!logits || token < n_vocab)) {
            candidates.push_back({ token, logits ? logits[token] : lowest, 0.0f });
        }
    }
}

void draft_rules::add_biases(std::vector<llama_token_data> & candidates) const {
    for (size_t i = 0; i < candidates.size() && !biases.empty(); ++i) {
        if (const auto bias = biases.find(candidates[i].id); bias != biases.end()) {
            candidates[i].logit += bias->second;
        }
    }
    drop_impossible(candidates);
}

void draft_rules::penalise(const tokens & proposed, std::vector<llama_token_data> & candidates) {
    for (follower & penalty : penalties) {
        apply_to(penalty.after(proposed), candidates);
    }
}

// As the target does it: a first draw that ignores the grammar, and if that is rejected, a second with new noise.
draw_guess draft_rules::guess_adjusted(const tokens & proposed, std::vector<llama_token_data> & candidates) {
    const draw_settings draw = draw_after(proposed);
    if (grammar_after(proposed) && draw.temperature > 0.0f) {
        std::vector<llama_token_data> all   = candidates;
        const draw_guess              first = guess_among(all, draw);
        if (first.token == LLAMA_TOKEN_NULL || allows(proposed, first.token)) {
            return first;
        }
        keep_allowed(proposed, candidates);
        return guess_among(candidates, draw, 1);
    }
    keep_allowed(proposed, candidates);
    return guess_among(candidates, draw);
}

draw_guess draft_rules::guess_biased(const tokens & proposed, std::vector<llama_token_data> & candidates) {
    if (penalties.empty()) {
        return guess_adjusted(proposed, candidates);
    }
    std::vector<llama_token_data> full = candidates;
    penalise(proposed, full);
    for (size_t i = 0; i < candidates.size(); ++i) {
        candidates[i].logit = (candidates[i].logit + full[i].logit) / 2;
    }
    drop_impossible(full);
    drop_impossible(candidates);

    const draw_guess by_full = guess_adjusted(proposed, full), by_half = guess_adjusted(proposed, candidates);
    if (by_full.token != by_half.token) {
        trials.push_back({ proposed, by_full.token, by_half.token });
    }
    return record.full_lead > 0 ? by_full : by_half;
}

draw_guess draft_rules::guess(const tokens & proposed, std::vector<llama_token_data> & candidates) {
    add_favoured(candidates, nullptr, 0);
    add_biases(candidates);
    return guess_biased(proposed, candidates);
}

draw_guess draft_rules::guess(const tokens & proposed, const float * logits, int n_vocab) {
    const draw_settings draw = draw_after(proposed);
    gather_guessable(logits, n_vocab, draw.temperature, gathered);
    if (gathered.empty()) {
        return {};
    }
    add_favoured(gathered, logits, n_vocab);
    add_biases(gathered);
    if (const draw_guess found = guess_biased(proposed, gathered); found.token != LLAMA_TOKEN_NULL) {
        return found;
    }

    // the rules allow none of the likely tokens
    gathered.resize(n_vocab);
    for (llama_token token = 0; token < n_vocab; ++token) {
        gathered[token] = { token, logits[token], 0.0f };
    }
    keep_allowed(proposed, gathered);
    add_biases(gathered);
    penalise(proposed, gathered);
    drop_impossible(gathered);
    return guess_among(gathered, draw, grammar.original != nullptr);
}

}  // namespace dspark
