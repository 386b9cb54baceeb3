// Preloaded into a llama-server on Linux: counts what a round costs besides arithmetic. It writes the totals to the file
// in COUNT_CALLS after every call, and needs no change to the engine, so it counts stock's too.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace {

// As COUNTERS in tools/bench/round_counts.py.
enum counter { submissions, waits, dispatches, graphs_built, graph_splits, uploads, bytes_up, downloads, bytes_down, n_counters };

void add(counter which, uint64_t amount = 1) {
    static uint64_t * const totals = [] {
        const int file = open(getenv("COUNT_CALLS"), O_RDWR);
        return static_cast<uint64_t *>(mmap(nullptr, n_counters * sizeof(uint64_t), PROT_WRITE, MAP_SHARED, file, 0));
    }();
    __atomic_fetch_add(totals + which, amount, __ATOMIC_RELAXED);
}

// Every function here takes at most six integers or pointers.
using word     = uintptr_t;
using function = word (*)(word, word, word, word, word, word);

function original(const char * name) {
    return reinterpret_cast<function>(dlsym(RTLD_NEXT, name));
}

function driver[n_counters];

template <counter which> word counted(word a, word b, word c, word d, word e, word f) {
    add(which);
    return driver[which](a, b, c, d, e, f);
}

template <counter which> function wrap(function found) {
    driver[which] = found;
    return counted<which>;
}

word wrap_device_function(const char * name, function found) {
    found = !strcmp(name, "vkQueueSubmit") ? wrap<submissions>(found) :
            !strcmp(name, "vkResetFences") ? wrap<waits>(found) :  // ggml resets a fence after each wait for it
            !strcmp(name, "vkCmdDispatch") ? wrap<dispatches>(found) :
                                             found;
    return reinterpret_cast<word>(found);
}

void count_transfer(word tensor, bool is_upload, size_t bytes) {
    static const auto is_host = reinterpret_cast<bool (*)(word)>(original("ggml_backend_buffer_is_host"));
    if (!is_host(reinterpret_cast<word *>(tensor)[1])) {
        add(is_upload ? uploads : downloads);
        add(is_upload ? bytes_up : bytes_down, bytes);
    }
}

}  // namespace

#define COUNTED(name, action)                                            \
    extern "C" word name(word a, word b, word c, word d, word e, word f) { \
        static const function next = original(#name);                    \
        action;                                                          \
        return next(a, b, c, d, e, f);                                   \
    }

COUNTED(ggml_backend_sched_alloc_graph, add(graphs_built))
COUNTED(ggml_backend_graph_compute_async, add(graph_splits))
COUNTED(ggml_backend_tensor_set, count_transfer(a, true, d))
COUNTED(ggml_backend_tensor_get, count_transfer(a, false, d))
COUNTED(ggml_backend_tensor_set_async, count_transfer(b, true, e))
COUNTED(ggml_backend_tensor_get_async, count_transfer(b, false, e))

extern "C" word vkGetInstanceProcAddr(word instance, const char * name) {
    static const auto next = reinterpret_cast<function (*)(word, const char *)>(dlsym(dlopen("libvulkan.so.1", RTLD_NOW), "vkGetInstanceProcAddr"));
    const function    found = next(instance, name);
    return found ? wrap_device_function(name, found) : 0;
}
