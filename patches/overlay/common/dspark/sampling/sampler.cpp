#include "sampler.h"

#include "../src/dspark/draft/leaders.h"
#include "common.h"
#include "noise.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <random>
#include <string_view>
#include <utility>

namespace dspark {

namespace {

// Logits are binned by their distance from the highest. The last bin, past 32, holds no weight worth a float.
constexpr int BINS_PER_UNIT = 64;
constexpr int LAST_BIN      = 32 * BINS_PER_UNIT;

// How far below the highest logit a shortlist goes, at each try.
constexpr float  SHORTLIST_REACHES[] = { 9.0f, 14.0f };
constexpr float  GUESS_REACH         = 12.0f;
constexpr size_t MAX_BIASED          = 256;  // llama.cpp searches a shortlist for each of them

const auto BIN_WEIGHTS = [] {
    std::array<float, LAST_BIN + 1> weights = {};
    for (int bin = 0; bin < LAST_BIN; ++bin) {
        weights[bin] = std::exp(-static_cast<double>(bin) / BINS_PER_UNIT);
    }
    return weights;
}();

float bin_position(float distance) {
    const float position = distance * BINS_PER_UNIT;
    return position < LAST_BIN ? position : LAST_BIN;  // NaN goes last too
}

// e^-distance, to 1e-6 and several times faster than expf
float weight_at(float position) {
    const int   bin  = static_cast<int>(position);
    const float rest = (position - bin) * (1.0f / BINS_PER_UNIT);
    return BIN_WEIGHTS[bin] * (1.0f - rest + 0.5f * rest * rest);
}

size_t highest(const llama_token_data_array * tokens) {
    size_t best = 0;
    float  top  = -INFINITY;
    for (size_t i = 0; i < tokens->size; ++i) {
        if (tokens->data[i].logit > top) {
            top  = tokens->data[i].logit;
            best = i;
        }
    }
    return best;
}

// The tokens that a shortlist left out: their summed weight, where a logit of `top` weighs 1.
struct left_out {
    double mass = 0.0;
    float  top  = -INFINITY;
};

// Keeps the fewest tokens whose probabilities add up to `p`, in no particular order.
void keep_top_p(llama_token_data_array * tokens, float p, left_out tail = {}) {
    if (p >= 1.0f || tokens->size < 2) {
        return;
    }
    const float top = tokens->data[highest(tokens)].logit;
    if (!std::isfinite(top)) {
        return;
    }

    std::array<double, LAST_BIN + 1> masses = {};
    for (size_t i = 0; i < tokens->size; ++i) {
        const float position = bin_position(top - tokens->data[i].logit);
        if (position < LAST_BIN) {
            masses[static_cast<int>(position)] += weight_at(position);
        }
    }
    double missing = p * std::accumulate(masses.begin(), masses.end(), tail.mass * std::exp(tail.top - top));
    int    edge    = 0;
    for (; edge < LAST_BIN - 1 && masses[edge] < missing; ++edge) {
        missing -= masses[edge];
    }

    // only the bin in which the sum is reached needs sorting
    std::vector<llama_token_data> on_edge;
    size_t                        n_kept = 0;
    for (size_t i = 0; i < tokens->size; ++i) {
        const float position = bin_position(top - tokens->data[i].logit);
        if (position < edge) {
            tokens->data[n_kept++] = tokens->data[i];
        } else if (position < edge + 1) {
            on_edge.push_back(tokens->data[i]);
        }
    }
    std::stable_sort(on_edge.begin(), on_edge.end(), [](const auto & a, const auto & b) { return a.logit > b.logit; });
    for (size_t i = 0; i < on_edge.size() && (missing > 0.0 || n_kept == 0); ++i) {
        tokens->data[n_kept++] = on_edge[i];
        missing -= weight_at(bin_position(top - on_edge[i].logit));
    }
    tokens->size = n_kept;
}

template <typename State> State & state_of(const llama_sampler * sampler) {
    return *static_cast<State *>(sampler->ctx);
}

template <typename State> llama_sampler_i * interface_of() {
    static llama_sampler_i iface = [] {
        llama_sampler_i i = {};
        i.name            = [](const llama_sampler *) {
            return State::NAME;
        };
        i.accept = [](llama_sampler * s, llama_token) {
            state_of<State>(s).accept();
        };
        i.apply = [](llama_sampler * s, llama_token_data_array * tokens) {
            state_of<State>(s).apply(tokens);
        };
        i.reset = [](llama_sampler * s) {
            state_of<State>(s).reset();
        };
        i.clone = [](const llama_sampler * s) {
            return llama_sampler_init(s->iface, new State(state_of<State>(s)));
        };
        i.free = [](llama_sampler * s) {
            delete static_cast<State *>(s->ctx);
        };
        return i;
    }();
    return &iface;
}

struct top_p_sampler {
    static constexpr const char * NAME = "top-p";

    float    p;
    left_out tail = {};  // of the next call only: a grammar's second draw has all tokens

    void accept() {}

    void reset() {}

    void apply(llama_token_data_array * tokens) { keep_top_p(tokens, p, std::exchange(tail, {})); }
};

struct dist_sampler {
    static constexpr const char * NAME = "dist";

    draw_settings draw;
    bool          is_seeded;
    int           attempt = 0;

    void accept() {
        draw.position++;
        attempt = 0;
    }

    void reset() {
        draw.seed     = is_seeded ? draw.seed : std::random_device{}();
        draw.position = 0;
        attempt       = 0;
    }

    void apply(llama_token_data_array * tokens) {
        if (tokens->size == 0) {
            tokens->selected = -1;
            return;
        }
        const shared_noise noise(draw.seed, draw.position, attempt++);

        tokens->selected = highest(tokens);
        const float top  = tokens->data[tokens->selected].logit;
        double      best = 0.0;
        double      sum  = 0.0;
        for (size_t i = 0; i < tokens->size; ++i) {
            llama_token_data & token = tokens->data[i];

            token.p = token.logit == top ? 1.0f : weight_at(bin_position(top - token.logit));
            sum += token.p;
            if (token.p > best * noise.uniform(token.id) && token.p > best * noise.exponential(token.id)) {
                best             = token.p / noise.exponential(token.id);
                tokens->selected = i;
            }
        }
        const float share = 1.0 / sum;
        for (size_t i = 0; i < tokens->size; ++i) {
            tokens->data[i].p *= share;
        }
    }
};

const dist_sampler * final_dist(const llama_sampler * chain) {
    const int n_samplers = chain ? llama_sampler_chain_n(chain) : 0;
    if (n_samplers == 0) {
        return nullptr;
    }
    const llama_sampler * last = llama_sampler_chain_get(const_cast<llama_sampler *>(chain), n_samplers - 1);
    return last->iface == interface_of<dist_sampler>() ? &state_of<dist_sampler>(last) : nullptr;
}

// The next sampler, other than the logit biases, that does anything. Those after a filter never see what it cuts.
llama_sampler * next_in_force(llama_sampler * chain, int & i) {
    for (; i < llama_sampler_chain_n(chain); ++i) {
        llama_sampler *        sampler = llama_sampler_chain_get(chain, i);
        const std::string_view name    = llama_sampler_name(sampler);

        const bool is_off = name.substr(0, 1) == "?" || (sampler->iface == interface_of<top_p_sampler>() &&
                                                         state_of<top_p_sampler>(sampler).p >= 1.0f);
        if (!is_off && name != "logit-bias") {
            ++i;
            return sampler;
        }
    }
    return nullptr;
}

// In order, and with any repeats.
std::vector<llama_token> biased_tokens(const common_params_sampling & params, const llama_vocab * vocab) {
    int32_t                  n_suppressed = 0;
    const llama_token *      suppressed   = llama_vocab_get_suppress_tokens(vocab, &n_suppressed);
    std::vector<llama_token> tokens(suppressed, suppressed + n_suppressed);
    for (const llama_logit_bias & bias : params.logit_bias) {
        if (bias.token >= 0 && bias.token < llama_vocab_n_tokens(vocab)) {
            tokens.push_back(bias.token);
        }
    }
    std::sort(tokens.begin(), tokens.end());
    return tokens;
}

void gather(const float * logits, int n_vocab, float floor, std::vector<llama_token_data> & tokens) {
    tokens.clear();
    each_leader(logits, n_vocab, floor, [&](llama_token id) { tokens.push_back({ id, logits[id], 0.0f }); });
}

bool takes_the_highest(const llama_sampler * filter, const common_params_sampling & params) {
    return std::string_view(llama_sampler_name(filter)) == "temp-ext" && params.temp <= 0.0f &&
           params.dynatemp_range == 0.0f;
}

bool only_lowers(const llama_sampler * sampler, const common_params_sampling & params) {
    return std::string_view(llama_sampler_name(sampler)) == "penalties" && params.penalty_repeat >= 1.0f &&
           params.penalty_freq >= 0.0f && params.penalty_present >= 0.0f;
}

// Gathers at least the token that is highest after penalties which only lower logits.
bool gather_penalised(llama_sampler *                 penalties,
                      const float *                   logits,
                      int                             n_vocab,
                      std::vector<llama_token_data> & tokens) {
    const float floor = highest_score(logits, n_vocab) - SHORTLIST_REACHES[0];
    if (!std::isfinite(floor)) {
        return false;
    }
    gather(logits, n_vocab, floor, tokens);
    std::vector<llama_token_data> lowered = tokens;
    llama_token_data_array        array   = { lowered.data(), lowered.size(), -1, false };
    llama_sampler_apply(penalties, &array);
    return !lowered.empty() && lowered[highest(&array)].logit > floor;
}

// Gathers at least what `filter` would keep, even if `n_biased` more tokens of any weight join them.
bool gather_for(llama_sampler *                 filter,
                const common_params_sampling &  params,
                const float *                   logits,
                int                             n_vocab,
                size_t                          n_biased,
                std::vector<llama_token_data> & tokens) {
    const std::string_view name = llama_sampler_name(filter);

    const bool is_top_p  = filter->iface == interface_of<top_p_sampler>();
    const bool is_greedy = takes_the_highest(filter, params);
    const bool is_min_p  = name == "min-p" && params.min_p <= 1.0f;
    if (!is_top_p && !is_greedy && !is_min_p && name != "top-k") {
        return false;
    }
    const float top = highest_score(logits, n_vocab);
    if (!std::isfinite(top)) {
        return false;
    }
    if (is_greedy || is_min_p) {
        gather(logits, n_vocab, is_greedy ? top : top + std::log(params.min_p) - 1.0f, tokens);
        return true;
    }

    for (float reach : SHORTLIST_REACHES) {
        gather(logits, n_vocab, top - reach, tokens);
        if (!is_top_p) {
            if (tokens.size() >= static_cast<size_t>(params.top_k)) {
                return true;
            }
            continue;
        }
        double mass = 0.0;
        for (const llama_token_data & token : tokens) {
            mass += weight_at(bin_position(top - token.logit));
        }
        top_p_sampler & top_p = state_of<top_p_sampler>(filter);
        const left_out  tail  = { mass_below(logits, n_vocab, top - reach, top), top };
        if (mass >= top_p.p * (mass + tail.mass + n_biased * std::exp(-reach))) {
            top_p.tail = tail;
            return true;
        }
    }
    return false;
}

bool by_logit(const llama_token_data & a, const llama_token_data & b) {
    return a.logit > b.logit;
}

// The target cannot pick what its own filters cut, so a draft applies them too.
void apply_filters(std::vector<llama_token_data> & candidates, const draw_settings & draw) {
    if (draw.top_k > 0 && static_cast<size_t>(draw.top_k) < candidates.size()) {
        std::nth_element(candidates.begin(), candidates.begin() + draw.top_k, candidates.end(), by_logit);
        candidates.resize(draw.top_k);
    }
    llama_token_data_array array = { candidates.data(), candidates.size(), -1, false };
    keep_top_p(&array, draw.top_p);
    candidates.resize(array.size);

    const float top   = std::min_element(candidates.begin(), candidates.end(), by_logit)->logit;
    const float floor = top + std::log(std::clamp(draw.min_p, 0.0f, 1.0f));
    candidates.erase(
        std::remove_if(candidates.begin(), candidates.end(), [&](const auto & c) { return c.logit < floor; }),
        candidates.end());
}

}  // namespace

llama_sampler * make_top_p_sampler(const common_params_sampling & params) {
    if (params.backend_sampling || params.min_keep > 1 || params.top_p >= 1.0f) {
        return llama_sampler_init_top_p(params.top_p, params.min_keep);
    }
    // top-p always keeps the best token, so it has no effect if only that one can come out of the chain
    const bool is_greedy = params.temp <= 0.0f && params.dynatemp_range == 0.0f && params.xtc_probability <= 0.0f &&
                           params.samplers == common_params_sampling().samplers;
    return llama_sampler_init(interface_of<top_p_sampler>(), new top_p_sampler{ is_greedy ? 1.0f : params.top_p });
}

llama_sampler * make_dist_sampler(const common_params_sampling & params) {
    if (params.backend_sampling) {
        return llama_sampler_init_dist(params.seed);
    }
    auto * sampler = new dist_sampler{
        { params.seed, 0, params.temp, params.top_k, params.top_p, params.min_p },
        params.seed != LLAMA_DEFAULT_SEED
    };
    sampler->reset();
    return llama_sampler_init(interface_of<dist_sampler>(), sampler);
}

draw_settings next_draw(const llama_sampler * chain) {
    const dist_sampler * sampler = final_dist(chain);
    return sampler ? sampler->draw : draw_settings();
}

uint32_t seed_of(const llama_sampler * chain) {
    const dist_sampler * sampler = final_dist(chain);
    return sampler ? sampler->draw.seed : llama_sampler_get_seed(chain);
}

bool keep_drawable(llama_sampler *                 chain,
                   const common_params_sampling &  params,
                   llama_context *                 ctx,
                   int                             output,
                   std::vector<llama_token_data> & tokens) {
    int             place     = 0;
    llama_sampler * filter    = next_in_force(chain, place);
    llama_sampler * penalties = filter && only_lowers(filter, params) ? filter : nullptr;
    if (penalties) {
        // only for a greedy draw: sums over a shortlist round differently, and would change seeded replies
        filter = next_in_force(chain, place);
        if (filter && params.min_p <= 1.0f && std::string_view(llama_sampler_name(filter)) == "min-p") {
            filter = next_in_force(chain, place);
        }
        filter = filter && takes_the_highest(filter, params) ? filter : nullptr;
    }
    if (!filter || params.backend_sampling || params.min_keep > 1 || llama_get_sampled_logits_ith(ctx, output)) {
        return false;
    }
    const llama_vocab * vocab   = llama_model_get_vocab(llama_get_model(ctx));
    const int           n_vocab = llama_vocab_n_tokens(vocab);
    float *             logits  = llama_get_logits_ith(ctx, output);

    // llama.cpp adds up a token's biases only if it has all tokens
    const std::vector<llama_token> biased = biased_tokens(params, vocab);
    if (!logits || biased.size() > MAX_BIASED || std::adjacent_find(biased.begin(), biased.end()) != biased.end()) {
        return false;
    }

    // A biased token may end up anywhere, so it is hidden from the search and always listed.
    std::vector<llama_token_data> hidden;
    for (llama_token id : biased) {
        hidden.push_back({ id, std::exchange(logits[id], -INFINITY), 0.0f });
    }
    const bool is_enough = penalties ? gather_penalised(penalties, logits, n_vocab, tokens) :
                                       gather_for(filter, params, logits, n_vocab, biased.size(), tokens);
    for (const llama_token_data & token : hidden) {
        logits[token.id] = token.logit;
    }
    if (is_enough) {
        const auto added = tokens.insert(tokens.end(), hidden.begin(), hidden.end());
        std::inplace_merge(tokens.begin(), added, tokens.end(),
                           [](const auto & a, const auto & b) { return a.id < b.id; });
    }
    return is_enough;
}

void gather_guessable(const float *                   logits,
                      int                             n_vocab,
                      float                           temperature,
                      std::vector<llama_token_data> & candidates) {
    const float top = highest_score(logits, n_vocab);
    candidates.clear();
    if (std::isfinite(top)) {
        gather(logits, n_vocab, top - GUESS_REACH * std::clamp(temperature, 1.0f, 4.0f), candidates);
    }
}

draw_guess guess_among(std::vector<llama_token_data> & candidates, const draw_settings & draw, int attempt) {
    if (candidates.empty()) {
        return {};
    }
    if (draw.temperature > 0.0f) {
        apply_filters(candidates, draw);
        const shared_noise noise(draw.seed, draw.position, attempt);
        for (llama_token_data & c : candidates) {
            c.logit = c.logit / draw.temperature - std::log(noise.exponential(c.id));
        }
    }

    const llama_token_data best   = *std::min_element(candidates.begin(), candidates.end(), by_logit);
    float                  others = 1e-9f;
    for (const llama_token_data & c : candidates) {
        if (c.id != best.id && c.logit > best.logit - GUESS_REACH) {
            others += weight_at(bin_position(best.logit - c.logit));
        }
    }
    return { best.id, -std::log(others) };
}

}  // namespace dspark
