// The orders that our kernels rely on: of a graph's products, and of the cells that attention reads.
#include "dspark/hooks.h"
#include "llama-batch.h"
#include "llama-graph.h"
#include "llama-kv-cells.h"
#include "llama-model.h"

#include <algorithm>

namespace dspark::hooks {

void keep_together(const llm_graph_context &          graph,
                   const llama_layer &                layer,
                   const std::vector<ggml_tensor *> & products) {
    if (graph.model.arch == LLM_ARCH_LLAMA && layer.wq->buffer && ggml_backend_buffer_is_host(layer.wq->buffer)) {
        for (ggml_tensor * product : products) {
            ggml_build_forward_expand(graph.gf, product);
        }
    }
}

// By position. A list of several sequences keeps each one's cells together, and a shared prefix goes with the first
// that has it.
void order_cells(const llama_kv_cells & cells, const llama_ubatch & ubatch, ggml_tensor * lists) {
    const int64_t  n_rows = lists->ne[0], n_lists = lists->ne[1];
    const uint32_t last_owner = n_lists == 1 ? ubatch.n_seqs_unq - 1 : 0;

    const auto place = [&](int32_t cell) {
        uint32_t owner = 0;
        while (owner < last_owner && !cells.seq_has(cell, ubatch.seq_id_unq[owner])) {
            owner++;
        }
        return std::make_pair(owner, cells.pos_get(cell));
    };
    const auto by_place = [&](int32_t a, int32_t b) {
        return place(a) < place(b);
    };

    int32_t * const first = static_cast<int32_t *>(lists->data);
    for (int32_t * list = first; list < first + n_lists * n_rows; list += n_rows) {
        int32_t * end = std::find(list, list + n_rows, -1);
        if (!std::is_sorted(list, end, by_place)) {
            std::stable_sort(list, end, by_place);
        }
    }
}

}  // namespace dspark::hooks
