#include "ready-graphs.h"

#include "llama-context.h"
#include "llama-model.h"

int llama_context::dspark_graph_for(const llama_ubatch & ubatch) const {
    constexpr uint32_t MAX_TOKENS = 16;

    const bool is_worthwhile = !cparams.pipeline_parallel && !cparams.training && ubatch.n_tokens <= MAX_TOKENS;
    return is_worthwhile ? 4 * ubatch.n_tokens + 2 * (ubatch.token == nullptr) + (n_outputs > 0) :
                           dspark::ready_graphs::MAIN;
}

void llama_context::dspark_use_graph(int key) {
    if (!dspark_graphs) {
        dspark_graphs = std::make_shared<dspark::ready_graphs>();
    }
    if (key == dspark_graphs->current) {
        return;
    }
    for (int other : { dspark_graphs->current, key }) {
        dspark::ready_graphs::graph & graph = dspark_graphs->parked[other];
        std::swap(sched, graph.sched);
        std::swap(gf_res_prev, graph.results);
        std::swap(gf_res_prev_active, graph.active);
    }
    dspark_graphs->current = key;

    if (!sched) {
        sched_new(sched_params_cur);
        gf_res_prev[n_outputs > 0] = std::make_unique<llm_graph_result>(sched_params_cur.max_nodes);
    }
}

void llama_context::dspark_drop_graphs() {
    dspark_use_graph(dspark::ready_graphs::MAIN);
    if (!dspark_graphs->parked.empty()) {
        synchronize();
        dspark_graphs->parked.clear();
    }
}
