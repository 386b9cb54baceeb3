#include "nodes.h"

#include <map>
#include <mutex>

namespace dspark {

namespace {

// ggml's thread pool has no room for a board, and does not say when it ends. A later pool at its address takes it over.
task_board & board_of(const ggml_threadpool * pool) {
    static std::mutex                                    mutex;
    static std::map<const ggml_threadpool *, task_board> boards;

    thread_local const ggml_threadpool * last_pool;
    thread_local task_board *            last_board;
    if (!last_board || pool != last_pool) {
        const std::lock_guard<std::mutex> lock(mutex);
        last_pool  = pool;
        last_board = &boards[pool];
    }
    return *last_board;
}

}  // namespace

node_worker::node_worker(const ggml_compute_params * params) :
    worker(board_of(params->threadpool), params->ith, params->nth),
    params(params) {
    const size_t half = (std::max(params->wsize, ALIGNMENT) - ALIGNMENT) / 2 / ALIGNMENT * ALIGNMENT;

    shared  = reinterpret_cast<char *>(GGML_PAD(reinterpret_cast<uintptr_t>(params->wdata), ALIGNMENT));
    scratch = shared + half + half / params->nth / ALIGNMENT * ALIGNMENT * params->ith;
}

ggml_compute_params node_worker::params_for(int part, int n_parts) const {
    ggml_compute_params of_part = *params;
    of_part.ith                 = part;
    of_part.nth                 = n_parts;
    return of_part;
}

}  // namespace dspark
