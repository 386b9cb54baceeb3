// Keeps the draft's KV cache in step with the target, within a fixed size.
//
// The target's features wait on the host until a draft needs them. Rejected tokens therefore never reach the draft,
// and while it rests the rest go in as a few large batches.
#pragma once

#include "common.h"

#include <vector>

namespace dspark {

class feature_cache {
  public:
    // Sizes a draft's context for this window.
    static void size(llama_context_params & params, int32_t window);

    feature_cache(llama_context * target, llama_context * draft, int32_t window, uint32_t n_seq);

    // Takes the features of the batch that the target has just run.
    void collect(const common_batch & batch);

    // Makes the cache hold the sequence up to `end`. False if the draft failed to run.
    bool flush(llama_seq_id seq, llama_pos end);

    // The position after the last token collected, and how many are waiting.
    llama_pos end(llama_seq_id seq) const { return queues[seq].first + n_waiting(seq); }

    llama_pos n_waiting(llama_seq_id seq) const { return queues[seq].features.size() / width; }

  private:
    struct queue {
        llama_pos          first = 0;
        std::vector<float> features;
    };

    void cut(llama_seq_id seq, llama_pos end);
    void make_room(llama_seq_id seq, llama_pos first);

    llama_context *      target;
    llama_context *      draft;
    int32_t              window;
    std::vector<int32_t> layers;
    size_t               n_embd;
    size_t               width;
    std::vector<queue>   queues;
    common_batch         batch;
};

}  // namespace dspark
