#include "feature-cache.h"

#include "../src/llama-ext.h"

#include <algorithm>

namespace dspark {

namespace {

constexpr llama_pos N_SINKS = 4;  // the first tokens stay: attention leans on them however far away they are
constexpr uint32_t  N_BATCH = 128;

std::vector<int32_t> layers_of(const llama_model * draft) {
    const int32_t * ids = llama_model_target_layer_ids(draft);
    return { ids, ids + llama_model_target_layer_ids_n(draft) };
}

}  // namespace

void feature_cache::size(llama_context_params & params, int32_t window) {
    params.n_ubatch   = std::max(N_BATCH, params.n_outputs_max);
    params.n_batch    = params.n_ubatch;
    params.kv_unified = false;  // make_room() moves cells, so no two sequences may share one
    params.n_ctx      = params.n_seq_max * GGML_PAD(std::min<uint32_t>(params.n_ctx, window) + 2 * N_BATCH, 256);
}

feature_cache::feature_cache(llama_context * target, llama_context * draft, int32_t window, uint32_t n_seq) :
    target(target),
    draft(draft),
    window(window),
    layers(layers_of(llama_get_model(draft))),
    n_embd(llama_model_n_embd(llama_get_model(target))),
    width(n_embd * layers.size()),
    queues(n_seq),
    batch(draft) {
    for (int32_t layer : layers) {
        llama_set_embeddings_layer_inp(target, layer, true);
    }
}

void feature_cache::cut(llama_seq_id seq, llama_pos at) {
    queue & q = queues[seq];
    if (at < q.first || at > end(seq)) {
        q.first = at;
    }
    q.features.resize((at - q.first) * width);
}

void feature_cache::collect(const common_batch & ran) {
    std::vector<const float *> sources;
    for (int32_t layer : layers) {
        sources.push_back(llama_get_embeddings_layer_inp(target, layer));
    }
    for (int32_t row = 0; row < ran.size(); ++row) {
        const common_batch::token & token = ran.tokens[row];
        if (token.seq_id < 0 || static_cast<size_t>(token.seq_id) >= queues.size()) {
            continue;
        }
        cut(token.seq_id, token.pos[0]);
        std::vector<float> & features = queues[token.seq_id].features;
        for (const float * source : sources) {
            features.insert(features.end(), source + row * n_embd, source + (row + 1) * n_embd);
        }
    }
}

// Afterwards the cache ends just before `first`, and holds no more than the sinks and the window.
void feature_cache::make_room(llama_seq_id seq, llama_pos first) {
    llama_memory_t memory = llama_get_memory(draft);
    llama_memory_seq_rm(memory, seq, first, -1);

    const llama_pos last = llama_memory_seq_pos_max(memory, seq);
    if (last < 0) {
        return;
    }
    // the target went back further than the window: what is left moves up, as positions may not have gaps
    if (last + 1 < first) {
        llama_memory_seq_add(memory, seq, -1, -1, first - last - 1);
    }
    const llama_pos after_sinks = llama_memory_seq_pos_min(memory, seq) + N_SINKS;
    if (after_sinks < first - window) {
        llama_memory_seq_rm(memory, seq, after_sinks, first - window);
    }
}

bool feature_cache::flush(llama_seq_id seq, llama_pos at) {
    cut(seq, at);
    queue & q  = queues[seq];
    bool    ok = true;

    make_room(seq, q.first);
    for (llama_pos first = q.first; ok && first < at; first += N_BATCH) {
        if (first > q.first) {
            make_room(seq, first);
        }
        batch.clear();
        for (llama_pos pos = first; pos < std::min<llama_pos>(at, first + N_BATCH); ++pos) {
            const llama_pos sections[GGML_MROPE_SECTIONS] = { pos, pos, pos, 0 };
            batch.add_embd({ q.features.data() + (pos - q.first) * width, 1, width }, sections, seq, false);
        }
        ok = llama_process(draft, LLAMA_PROCESS_TYPE_DECODE, batch.get()) == 0;
    }

    q.first = at;
    q.features.clear();
    if (q.features.capacity() > N_BATCH * width) {
        q.features.shrink_to_fit();
    }
    return ok;
}

}  // namespace dspark
