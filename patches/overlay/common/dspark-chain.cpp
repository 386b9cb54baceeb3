#include "dspark-chain.h"

#include "dspark-noise.h"
#include "ggml-backend.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>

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

float dot_q8(const char * row, const int16_t * state, size_t n) {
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

void prefetch(const char * row, size_t n_bytes) {
#if defined(__GNUC__) || defined(__clang__)
    for (size_t line = 0; line < n_bytes + 63; line += 64) {
        __builtin_prefetch(row + line);
    }
#endif
}

bool by_logit(const llama_token_data & a, const llama_token_data & b) {
    return a.logit > b.logit;
}

}  // namespace

dspark_chain::matrix::matrix(const ggml_tensor * tensor) :
    tensor(tensor),
    data(static_cast<const char *>(tensor->data)) {
    if (!ggml_backend_buffer_is_host(tensor->buffer)) {
        copy.resize(ggml_nbytes(tensor));
        ggml_backend_tensor_get(tensor, copy.data(), 0, copy.size());
        data = copy.data();
    }
}

void dspark_chain::matrix::widen(int64_t index, float * out) const {
    if (tensor->type == GGML_TYPE_F32) {
        memcpy(out, row(index), tensor->ne[0] * sizeof(float));
    } else {
        ggml_get_type_traits(tensor->type)->to_float(row(index), out, tensor->ne[0]);
    }
}

dspark_chain::dspark_chain(llama_context * draft, int n_candidates) : draft(draft), n_candidates(n_candidates) {
    const llama_dspark_heads heads = llama_dspark_take_heads(draft);
    if (n_candidates == LLAMA_DSPARK_DEVICE_CANDIDATES) {
        device = llama_dspark_chain_on_device(draft, heads);
    }
    if (!device) {
        markov_in.emplace(heads.markov_in);
        markov_out.emplace(heads.markov_out);
        state.resize(heads.markov_in->ne[0]);
    }
    if (heads.confidence) {
        confidence_weights.resize(heads.confidence->ne[0]);
        matrix(heads.confidence).widen(0, confidence_weights.data());
    }
    if (heads.confidence_bias) {
        matrix(heads.confidence_bias).widen(0, &confidence_bias);
    }
}

// About n_candidates of the highest logits: the threshold comes from a sample of them.
void dspark_chain::gather_candidates(const float * logits) {
    const int n_vocab   = markov_out->tensor->ne[1];
    float     threshold = -INFINITY;
    if (n_candidates > 0 && n_candidates < n_vocab / 2) {
        const int stride = std::max(1, n_candidates / 32) | 1;
        scratch.clear();
        for (int token = 0; token < n_vocab; token += stride) {
            scratch.push_back(std::isnan(logits[token]) ? -INFINITY : logits[token]);
        }
        const auto nth = scratch.begin() + n_candidates / stride;
        std::partial_sort(scratch.begin(), nth + 1, scratch.end(), std::greater<>());
        threshold = *nth;
    }
    candidates.clear();
    for (int token = 0; token < n_vocab; ++token) {
        if (logits[token] >= threshold) {
            candidates.push_back({ token, logits[token], 0.0f });
        }
    }
}

void dspark_chain::add_markov_terms() {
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
        prefetch(markov_out->row(candidates[std::min(i + 8, candidates.size() - 1)].id), markov_out->tensor->nb[1]);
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

// The target cannot pick what its own filters cut, so the draft applies them too.
void dspark_chain::truncate(const dspark_draw & draw) {
    if (draw.top_k > 0 && static_cast<size_t>(draw.top_k) < candidates.size()) {
        std::nth_element(candidates.begin(), candidates.begin() + draw.top_k, candidates.end(), by_logit);
        candidates.resize(draw.top_k);
    }
    llama_token_data_array array = { candidates.data(), candidates.size(), -1, false };
    dspark_keep_top_p(&array, draw.top_p);
    candidates.resize(array.size);

    const float top   = std::min_element(candidates.begin(), candidates.end(), by_logit)->logit;
    const float floor = top + std::log(std::clamp(draw.min_p, 0.0f, 1.0f));
    candidates.erase(
        std::remove_if(candidates.begin(), candidates.end(), [&](const auto & c) { return c.logit < floor; }),
        candidates.end());
}

void dspark_chain::announce(llama_seq_id seq, int n_rows, dspark_draw first) {
    if (device) {
        device->draws[seq].clear();
        for (int row = 0; row < n_rows; ++row) {
            const dspark_noise noise(first.seed, first.position + row);
            device->draws[seq].push_back({ noise.key, first.temperature, first.top_k, first.top_p, first.min_p });
        }
    }
}

dspark_chain::pick dspark_chain::next(llama_token previous, int row, const dspark_draw & draw) {
    const float * output = llama_get_embeddings_nextn_ith(draft, row);
    if (!device) {
        return pick_on_host(previous, llama_get_logits_ith(draft, row), output, draw);
    }
    llama_dspark_pick picked;
    memcpy(&picked, output, sizeof(picked));

    dspark_evidence evidence;
    evidence.margin = picked.margin;
    if (!confidence_weights.empty()) {
        evidence.confidence = confidence_bias + picked.confidence;
    }
    return { picked.token >= 0.0f ? static_cast<llama_token>(picked.token) : LLAMA_TOKEN_NULL, evidence };
}

dspark_chain::pick dspark_chain::pick_on_host(llama_token         previous,
                                              const float *       logits,
                                              const float *       hidden,
                                              const dspark_draw & draw) {
    markov_in->widen(previous, state.data());
    gather_candidates(logits);
    add_markov_terms();
    if (candidates.empty()) {
        return { LLAMA_TOKEN_NULL, {} };
    }

    if (draw.temperature > 0.0f) {
        truncate(draw);
        const dspark_noise noise(draw.seed, draw.position);
        for (llama_token_data & c : candidates) {
            c.logit = c.logit / draw.temperature - std::log(noise.exponential(c.id));
        }
    }

    const llama_token_data best   = *std::min_element(candidates.begin(), candidates.end(), by_logit);
    float                  others = 1e-9f;
    for (const llama_token_data & c : candidates) {
        others += c.id != best.id && c.logit > best.logit - 12.0f ? std::exp(c.logit - best.logit) : 0.0f;
    }

    dspark_evidence evidence;
    evidence.margin = -std::log(others);
    if (!confidence_weights.empty()) {
        const size_t n_embd = confidence_weights.size() - state.size();
        evidence.confidence = confidence_bias + dot(confidence_weights.data(), hidden, n_embd) +
                              dot(confidence_weights.data() + n_embd, state.data(), state.size());
    }
    return { best.id, evidence };
}
