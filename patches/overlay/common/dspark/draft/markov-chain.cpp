#include "markov-chain.h"

#include "../src/dspark/draft/leaders.h"
#include "../src/llama-ext.h"
#include "dspark/sampling/noise.h"
#include "ggml-backend.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace dspark {

namespace {

constexpr int Q8_VALUES = 32;

// In several independent sums, which compilers may turn into vectors.
float dot(const float * a, const float * b, size_t n) {
    float  sums[8] = {};
    size_t i       = 0;
    for (; i + 8 <= n; i += 8) {
        for (int lane = 0; lane < 8; ++lane) {
            sums[lane] += a[i + lane] * b[i + lane];
        }
    }
    return std::inner_product(a + i, a + n, b + i, std::accumulate(sums, sums + 8, 0.0f));
}

// A finite F16.
float scale_of(const char * block) {
    uint16_t half;
    memcpy(&half, block, sizeof(half));
    const uint32_t bits = (half & 0x8000u) << 16 | (half & 0x7fffu) << 13;
    float          value;
    memcpy(&value, &bits, sizeof(value));
    return value * 0x1p112f;
}

DSPARK_ALSO_AVX2 float dot_q8(const char * row, const int16_t * state, size_t n) {
    float sum = 0.0f;
    for (size_t start = 0; start < n; start += Q8_VALUES, row += 2 + Q8_VALUES) {
        int32_t block = 0;
#pragma GCC unroll 1  // unrolled, it is no longer recognised as a dot product
        for (int i = 0; i < Q8_VALUES; ++i) {
            block += static_cast<int16_t>(static_cast<int8_t>(row[2 + i])) * state[start + i];
        }
        sum += scale_of(row) * block;
    }
    return sum;
}

}  // namespace

markov_chain::matrix::matrix(const ggml_tensor * tensor) :
    tensor(tensor),
    data(static_cast<const char *>(tensor->data)) {
    if (!ggml_backend_buffer_is_host(tensor->buffer)) {
        copy.resize(ggml_nbytes(tensor));
        ggml_backend_tensor_get(tensor, copy.data(), 0, copy.size());
        data = copy.data();
    }
}

void markov_chain::matrix::widen(int64_t index, float * out) const {
    if (tensor->type == GGML_TYPE_F32) {
        memcpy(out, row(index), tensor->ne[0] * sizeof(float));
    } else {
        ggml_get_type_traits(tensor->type)->to_float(row(index), out, tensor->ne[0]);
    }
}

markov_chain::markov_chain(llama_context * draft, int n_candidates) : draft(draft), n_candidates(n_candidates) {
    const draft_heads heads = take_heads(draft);
    if (n_candidates == DEVICE_CANDIDATES) {
        device = markov_on_device(draft, heads);
    }
    if (!device) {
        markov_in.emplace(heads.markov_in);
        markov_out.emplace(heads.markov_out);
        state.resize(heads.markov_in->ne[0]);
        shortlist = use_shortlist(draft, n_candidates);
    }
    if (heads.confidence) {
        confidence_weights.resize(heads.confidence->ne[0]);
        matrix(heads.confidence).widen(0, confidence_weights.data());
    }
    if (heads.confidence_bias) {
        matrix(heads.confidence_bias).widen(0, &confidence_bias);
    }
}

void markov_chain::gather_candidates(int row) {
    if (shortlist) {
        candidates = shortlist->rows[row];
        return;
    }
    const float * logits  = llama_get_logits_ith(draft, row);
    const int     n_vocab = markov_out->tensor->ne[1];
    candidates.clear();
    each_leader(logits, n_vocab, floor_for(logits, n_vocab, n_candidates),
                [&](llama_token token) { candidates.push_back({ token, logits[token], 0.0f }); });
}

void markov_chain::add_markov_terms() {
    const size_t rank = state.size();

    float peak = 1e-20f;
    for (float value : state) {
        peak = std::max(peak, std::fabs(value));
    }
    const float          unit = peak / 32767;
    std::vector<int16_t> rounded(rank);
    std::transform(state.begin(), state.end(), rounded.begin(), [&](float value) { return std::lrint(value / unit); });

    scratch.resize(rank);
    for (size_t i = 0; i < candidates.size(); ++i) {
        prefetch_row(markov_out->row(candidates[std::min(i + 8, candidates.size() - 1)].id), markov_out->tensor->nb[1]);
        if (markov_out->tensor->type == GGML_TYPE_Q8_0) {
            candidates[i].logit += unit * dot_q8(markov_out->row(candidates[i].id), rounded.data(), rank);
        } else {
            markov_out->widen(candidates[i].id, scratch.data());
            candidates[i].logit += dot(scratch.data(), state.data(), rank);
        }
    }
    candidates.erase(
        std::remove_if(candidates.begin(), candidates.end(), [](const auto & c) { return !std::isfinite(c.logit); }),
        candidates.end());
}

void markov_chain::announce(llama_seq_id seq, int n_rows, draw_settings first) {
    if (device) {
        device->draws[seq].clear();
        for (int row = 0; row < n_rows; ++row) {
            const shared_noise noise(first.seed, first.position + row);
            device->draws[seq].push_back({ noise.key, first.temperature, first.top_k, first.top_p, first.min_p });
        }
    }
}

std::optional<token_guess> markov_chain::read_device_pick(const float * output) const {
    device_pick picked;
    memcpy(&picked, output, sizeof(picked));
    if (!(picked.token >= 0.0f)) {
        return std::nullopt;
    }
    const float confidence = confidence_weights.empty() ? 0.0f : confidence_bias + picked.confidence;
    return token_guess{
        static_cast<llama_token>(picked.token), { confidence, picked.margin }
    };
}

float markov_chain::confidence_of(const float * hidden) const {
    if (confidence_weights.empty()) {
        return 0.0f;
    }
    const size_t n_embd = confidence_weights.size() - state.size();
    return confidence_bias + dot(confidence_weights.data(), hidden, n_embd) +
           dot(confidence_weights.data() + n_embd, state.data(), state.size());
}

std::optional<token_guess> markov_chain::next(llama_token                 previous,
                                              int                         row,
                                              draft_rules &               rules,
                                              const draft_rules::tokens & proposed) {
    const float * output = llama_get_embeddings_nextn_ith(draft, row);
    if (device) {
        const std::optional<token_guess> picked = read_device_pick(output);
        return !picked || rules.allows(proposed, picked->token) ? picked : token_guess();
    }
    markov_in->widen(previous, state.data());
    gather_candidates(row);
    add_markov_terms();
    if (candidates.empty()) {
        return std::nullopt;
    }
    const draw_guess guess = rules.guess(proposed, candidates);
    return token_guess{
        guess.token, { confidence_of(output), guess.margin }
    };
}

}  // namespace dspark
