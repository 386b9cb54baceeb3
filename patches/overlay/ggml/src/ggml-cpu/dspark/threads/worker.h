// Shares work among threads so that a slow or absent one delays nobody.
//
// All threads go through the same series of phases. A phase is over when its items are done, whoever did them, and not
// when every thread has arrived. A thread that comes late passes through the finished phases at once, so the code
// between two phases may read only what stays the same throughout, such as the shapes of tensors.
#pragma once

#include "seat.h"

#include <atomic>
#include <cstdint>
#include <functional>

namespace dspark {

// How many items a task may have. Tasks shrink as a phase goes on, so that all threads end together.
struct grain {
    int64_t least, most;
};

// What the threads share. Items are numbered through all phases.
struct task_board {
    static constexpr int     N_SLOTS = seating::N_SEATS;
    static constexpr int64_t NO_TASK = -1;

    struct alignas(64) slot {
        std::atomic<int64_t> first_item{ NO_TASK };
    };

    alignas(128) std::atomic<int64_t> n_taken{ 0 };
    alignas(128) std::atomic<int64_t> n_done{ 0 };
    alignas(128) std::atomic<int> n_left{ 0 };
    slot    held[N_SLOTS];  // by thread: the task that others may take from it
    seating seats;
};

// One thread's way through a series of phases. The board is free for another series once all workers are destroyed.
class worker {
  public:
    const int n_threads;

    worker(task_board & board, int index, int n_threads) :
        n_threads(n_threads),
        board(board),
        index(index),
        place(board.seats, index, n_threads) {}

    worker(const worker &) = delete;
    ~worker();

    // Calls work(begin, end) for ranges that cover the items once, and returns when all have been done.
    template <typename Work> void share(int64_t n_items, grain sizes, const Work & work) {
        run_phase(n_items, sizes, nullptr, std::cref(work));
    }

    // The same, for phases that are shorter than the milliseconds for which another program can take a core. A task
    // that is overdue is computed again by a thread that waits for it, and only one of the two calls publish().
    //
    // So compute() must write only to its thread's own memory. It may also run on while later phases overwrite its
    // inputs. Its result is then thrown away, but it must stay within bounds whatever it reads.
    template <typename Compute, typename Publish>
    void share_with_takeover(int64_t n_items, grain sizes, const Compute & compute, const Publish & publish) {
        run_phase(n_items, sizes, std::cref(compute), std::cref(publish));
    }

    // How many of this phase's items no thread has taken yet. It is a hint, since another may take some at once.
    int64_t n_untaken() const { return n_earlier - board.n_taken.load(std::memory_order_relaxed); }

  private:
    using task = std::function<void(int64_t begin, int64_t end)>;

    task_board & board;
    const int    index;
    seat         place;
    int64_t      n_earlier = 0;  // the items of the phases before this one

    void run_phase(int64_t n_items, grain sizes, const task & compute, const task & publish);
};

}  // namespace dspark
