// Chooses each graph's number of threads. Slow cores help a prompt, but a plain step is bound by memory.
#include "dspark-cpu.h"
#include "ggml-cpu.h"
#include "nodes.h"
#include "threads/thread-count.h"

#include <chrono>
#include <cstdlib>
#include <map>
#include <mutex>

using namespace dspark;

namespace {

struct graph_summary {
    size_t  weight_bytes        = 0;
    int64_t n_tokens            = 0;
    double  multiply_adds       = 1;
    bool    has_stock_products  = false;
    bool    has_stock_attention = false;

    explicit graph_summary(const ggml_cgraph * graph) {
        for (int i = 0; i < graph->n_nodes; ++i) {
            const ggml_tensor * op = graph->nodes[i];
            if (op->op == GGML_OP_MUL_MAT || op->op == GGML_OP_MUL_MAT_ID) {
                multiply_adds += static_cast<double>(ggml_nelements(op)) * op->src[0]->ne[0];
                has_stock_products |= !is_ours(op);
                if (op->src[0]->op == GGML_OP_NONE && !is_small_node(op)) {
                    weight_bytes += ggml_nbytes(op->src[0]);
                    n_tokens = std::max(n_tokens, ggml_nrows(op->src[1]));
                }
            } else if (op->op == GGML_OP_FLASH_ATTN_EXT) {
                multiply_adds += 2.0 * ggml_nelements(op) * (op->src[3] ? op->src[3]->ne[0] : op->src[1]->ne[1]);
                has_stock_attention |= !ggml_is_empty(op) && !is_ours(op);
            }
        }
    }

    // Graphs of one kind cost about the same for each multiply-add.
    std::pair<size_t, int64_t> kind() const { return { weight_bytes, std::min(n_tokens, STEP_TOKENS + 1) }; }
};

int least_threads() {
    const char * setting = getenv("DSPARK_THREADS_MIN");
    return setting ? atoi(setting) : 0;
}

}  // namespace

ggml_status ggml_cpu_dspark_compute_graph(ggml_cgraph * graph, ggml_cplan * plan) {
    static const int least = least_threads();

    const int most = plan->n_threads;
    if (least < 1 || least >= most) {
        return ggml_graph_compute(graph, plan);
    }
    const graph_summary summary(graph);
    if (summary.has_stock_attention) {  // its bits depend on the number of threads
        plan->n_threads = least;
        return ggml_graph_compute(graph, plan);
    }

    static std::mutex                                                         mutex;
    static std::map<std::pair<std::pair<size_t, int64_t>, int>, thread_count> counts;

    std::unique_lock<std::mutex> lock(mutex);
    const int      first = summary.has_stock_products ? least : most;  // ggml's own wait for the slowest thread
    thread_count & count = counts.try_emplace({ summary.kind(), most }, least, most, first).first->second;
    plan->n_threads      = count.next();
    if (count.is_trial()) {
        GGML_LOG_DEBUG("dspark: trying %d threads for a batch of %d\n", plan->n_threads,
                       static_cast<int>(summary.n_tokens));
    }
    lock.unlock();

    const auto                          start   = std::chrono::steady_clock::now();
    const ggml_status                   status  = ggml_graph_compute(graph, plan);
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;

    lock.lock();
    count.record(plan->n_threads, elapsed.count() / summary.multiply_adds);
    return status;
}
