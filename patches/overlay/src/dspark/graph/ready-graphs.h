// The graphs of a round, kept ready. llama.cpp keeps one, and a round alternates between several, so it built and
// allocated each anew, on one thread, while the GPU or the other cores stood idle.
#pragma once

#include "ggml-cpp.h"
#include "llama-graph.h"

#include <array>
#include <map>

namespace dspark {

struct ready_graphs {
    static constexpr int MAIN = 0;  // llama.cpp's own, which has room for the largest batch

    struct graph {
        ggml_backend_sched_ptr              sched;
        std::array<llm_graph_result_ptr, 2> results;
        llm_graph_result *                  active = nullptr;
    };

    std::map<int, graph> parked;
    int                  current = MAIN;
};

}  // namespace dspark
