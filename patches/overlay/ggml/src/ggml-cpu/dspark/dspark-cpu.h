// The hooks that the CPU backend calls. Each returns false for an operation that it leaves to the stock code.
#pragma once

#include "ggml.h"

#ifdef __cplusplus
extern "C" {
#endif

struct ggml_compute_params;
struct ggml_cplan;

bool ggml_cpu_dspark_forbids_repacking(const struct ggml_tensor * op);
bool ggml_cpu_dspark_work_size(int n_threads, const struct ggml_tensor * op, size_t * size);
bool ggml_cpu_dspark_compute_forward(const struct ggml_compute_params * params, struct ggml_tensor * op);

// Computes the node at `index` with some that follow it, and returns how many nodes to skip. 0 if it did nothing.
int ggml_cpu_dspark_compute_fused(const struct ggml_compute_params * params,
                                  const struct ggml_cgraph *         graph,
                                  int                                index);

// Calls ggml_graph_compute(), with fewer threads than planned if DSPARK_THREADS_MIN allows it and they are faster.
enum ggml_status ggml_cpu_dspark_compute_graph(struct ggml_cgraph * graph, struct ggml_cplan * plan);

#ifdef __cplusplus
}
#endif
