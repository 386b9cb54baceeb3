// Drives the sharing of work and the choice of a thread count for test_threads.py. Nothing here depends on speed.
#include "threads/thread-count.h"
#include "threads/worker.h"

#include <atomic>
#include <thread>
#include <vector>

using namespace dspark;

namespace {

template <typename Body> void on_threads(int n_threads, Body body) {
    std::vector<std::thread> threads;
    for (int index = 0; index < n_threads; ++index) {
        threads.emplace_back(body, index);
    }
    for (std::thread & thread : threads) {
        thread.join();
    }
}

void wait_until(const std::atomic<bool> & flag) {
    while (!flag) {
        std::this_thread::yield();
    }
}

// In each phase every item becomes the sum of itself and its neighbour, so one that is lost, repeated or early shows.
struct sums {
    int        n_items, n_phases;
    uint32_t * rows;  // [n_phases + 1][n_items], zero after the first row

    template <typename Pause> void compute(worker & w, Pause pause) const {
        std::vector<uint32_t> own(n_items);
        for (int phase = 0; phase < n_phases; ++phase) {
            uint32_t * before = rows + phase * n_items;
            const auto add    = [&](int64_t begin, int64_t end) {
                pause();
                for (int64_t i = begin; i < end; ++i) {
                    own[i] = before[i] + before[(i + 1) % n_items];
                }
            };
            const auto publish = [&](int64_t begin, int64_t end) {
                for (int64_t i = begin; i < end; ++i) {
                    before[n_items + i] += own[i];
                }
            };
            const grain sizes = { 1 + phase % 3, 1 + phase % 11 };
            if (phase % 2 == 0) {
                w.share_with_takeover(n_items, sizes, add, publish);
            } else {
                w.share(n_items, sizes, [&](int64_t begin, int64_t end) {
                    add(begin, end);
                    publish(begin, end);
                });
            }
        }
    }
};

task_board board;  // for all calls, as each must leave it free

}  // namespace

extern "C" void sum_together(int n_threads, int n_items, int n_phases, uint32_t * rows) {
    on_threads(n_threads, [&](int index) {
        worker w(board, index, n_threads);
        sums{ n_items, n_phases, rows }.compute(w, [&] { std::this_thread::yield(); });
    });
}

// Thread 0 stops in its first task, and thread 1 does not begin, until thread 2 has got through all phases.
extern "C" void sum_without_the_others(int n_items, int n_phases, uint32_t * rows) {
    std::atomic<bool> is_stuck{ false }, is_finished{ false };
    on_threads(3, [&](int index) {
        if (index > 0) {
            wait_until(index == 1 ? is_finished : is_stuck);
        }
        worker w(board, index, 3);
        sums{ n_items, n_phases, rows }.compute(w, [&] {
            if (index == 0) {
                is_stuck = true;
                wait_until(is_finished);
            }
        });
        is_finished = true;
    });
}

// `costs` is [n_graphs][most + 1], by the number of threads.
extern "C" void choose_counts(int least, int most, int first, int n_graphs, const double * costs, int * chosen) {
    thread_count count(least, most, first);
    for (int graph = 0; graph < n_graphs; ++graph, costs += most + 1) {
        chosen[graph] = count.next();
        count.record(chosen[graph], costs[chosen[graph]]);
    }
}
