#include "dspark-sampling.h"

#include "common.h"
#include "dspark-noise.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <random>

namespace {

// Logits are binned by their distance from the highest. The last bin, past 32, holds no weight worth a float.
constexpr int BINS_PER_UNIT = 64;
constexpr int LAST_BIN      = 32 * BINS_PER_UNIT;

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

    float p;

    void accept() {}

    void reset() {}

    void apply(llama_token_data_array * tokens) const { dspark_keep_top_p(tokens, p); }
};

struct dist_sampler {
    static constexpr const char * NAME = "dist";

    dspark_draw draw;
    bool        is_seeded;
    int         attempt = 0;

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
        const dspark_noise noise(draw.seed, draw.position, attempt++);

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

}  // namespace

void dspark_keep_top_p(llama_token_data_array * tokens, float p) {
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
    double missing = p * std::accumulate(masses.begin(), masses.end(), 0.0);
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

llama_sampler * dspark_sampler_init_top_p(const common_params_sampling & params) {
    if (params.backend_sampling || params.min_keep > 1 || params.top_p >= 1.0f) {
        return llama_sampler_init_top_p(params.top_p, params.min_keep);
    }
    // top-p always keeps the best token, so it has no effect if only that one can come out of the chain
    const bool is_greedy = params.temp <= 0.0f && params.dynatemp_range == 0.0f && params.xtc_probability <= 0.0f &&
                           params.samplers == common_params_sampling().samplers;
    return llama_sampler_init(interface_of<top_p_sampler>(), new top_p_sampler{ is_greedy ? 1.0f : params.top_p });
}

llama_sampler * dspark_sampler_init_dist(const common_params_sampling & params) {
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

dspark_draw dspark_sampler_next_draw(const llama_sampler * chain) {
    const dist_sampler * sampler = final_dist(chain);
    return sampler ? sampler->draw : dspark_draw();
}

uint32_t dspark_sampler_seed(const llama_sampler * chain) {
    const dist_sampler * sampler = final_dist(chain);
    return sampler ? sampler->draw.seed : llama_sampler_get_seed(chain);
}
