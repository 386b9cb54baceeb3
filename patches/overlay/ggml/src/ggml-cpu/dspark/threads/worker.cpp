#include "worker.h"

#include <algorithm>
#include <chrono>
#include <thread>

#if defined(__x86_64__) || defined(_M_X64)
#    include <emmintrin.h>
#endif

namespace dspark {

namespace {

using namespace std::chrono_literals;
using clock = std::chrono::steady_clock;

constexpr int  SPINS_A_LOOK   = 64;     // between looks at the clock and at the other threads' tasks
constexpr auto LEAST_PATIENCE = 10us;
constexpr auto BLIND_PATIENCE = 300us;  // of a thread that has done none of the phase's items

// The thread that is late may need this core. But if another program gets it instead, that costs milliseconds.
constexpr auto SPIN_ON_SHARED_CORE = 50us;
constexpr auto SPIN_ON_OWN_CORE    = 5ms;

void relax() {
#if defined(__x86_64__) || defined(_M_X64)
    _mm_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

bool release(task_board::slot & slot, int64_t first_item) {
    return slot.first_item.compare_exchange_strong(first_item, task_board::NO_TASK);
}

}  // namespace

worker::~worker() {
    if (board.n_left.fetch_add(1) + 1 == n_threads) {
        board.n_taken = 0;
        board.n_done  = 0;
        board.n_left  = 0;
    }
}

void worker::run_phase(int64_t n_items, grain sizes, const task & compute, const task & publish) {
    const int64_t first = n_earlier, end = n_earlier += n_items;

    const auto is_over = [&] {
        return board.n_done.load(std::memory_order_acquire) >= end;
    };
    // A task is half of a fair share of what is left, which a core at half the average speed still ends in time.
    const auto size_at = [&](int64_t item) {
        const int64_t wanted = n_threads == 1 ? n_items : (end - item) / (2 * n_threads);
        return std::min(end - item, std::clamp(wanted, sizes.least, std::max(sizes.least, sizes.most)));
    };
    // Without a slot, nobody can take the task over.
    const auto run_task = [&](int64_t item, task_board::slot * slot) {
        const int64_t begin = item - first, size = size_at(item);
        if (slot) {
            slot->first_item.store(item, std::memory_order_relaxed);
        }
        if (compute) {
            compute(begin, begin + size);
        }
        if (!slot || release(*slot, item)) {
            publish(begin, begin + size);
            board.n_done.fetch_add(size, std::memory_order_release);
        }
    };
    if (is_over()) {
        return;
    }
    place.keep_apart();

    task_board::slot * own     = compute && index < task_board::N_SLOTS ? &board.held[index] : nullptr;
    const auto         started = clock::now();
    int64_t            n_own   = 0;
    for (int64_t item = board.n_taken.load(std::memory_order_relaxed); item < end;) {
        if (board.n_taken.compare_exchange_weak(item, item + size_at(item), std::memory_order_relaxed)) {
            run_task(item, own);
            n_own += size_at(item);
            item = board.n_taken.load(std::memory_order_relaxed);
        }
    }

    // Waiting for as long as a task would take here costs at most twice the better choice.
    const auto finished = clock::now();
    const auto patience = [&](int64_t item) -> clock::duration {
        return n_own ? LEAST_PATIENCE + (finished - started) * size_at(item) / n_own : BLIND_PATIENCE;
    };
    for (int spins = 1; !is_over(); ++spins) {
        relax();
        if (spins % SPINS_A_LOOK != 0) {
            continue;
        }
        const auto waited = clock::now() - finished;
        for (int thread = 0; compute && thread < std::min(n_threads, task_board::N_SLOTS); ++thread) {
            const int64_t item = board.held[thread].first_item.load(std::memory_order_relaxed);
            if (item >= first && item < end && waited > patience(item) && release(board.held[thread], item)) {
                run_task(item, nullptr);
            }
        }
        if ((waited > SPIN_ON_OWN_CORE || (waited > SPIN_ON_SHARED_CORE && place.may_be_shared())) && !is_over()) {
            std::this_thread::yield();
        }
    }
}

}  // namespace dspark
