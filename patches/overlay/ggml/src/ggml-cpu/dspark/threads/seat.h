// Keeps threads that work together on different processors.
//
// When another program is busy on one processor, Linux tends to leave that one to it, and to put two of our threads on
// another. Those then take turns for milliseconds, and do no more than one would.
#pragma once

#include <atomic>

#ifdef __linux__
#    include <sched.h>
#endif

namespace dspark {

// The processor on which each of the first threads was last seen, plus 1. It is 0 where that is unknown.
struct alignas(128) seating {
    static constexpr int N_SEATS = 64;

    std::atomic<int> processors[N_SEATS] = {};
};

// One thread's place. The processors that it may use are as before once this is destroyed.
class seat {
  public:
    seat(seating & all, int index, int n_threads);
    seat(const seat &) = delete;
    ~seat();

    // Moves to a processor that none of the others has, if it shares one with an earlier thread. So the first thread,
    // which is the caller's own, is never touched.
    void keep_apart();

    // True also where the system does not tell.
    bool may_be_shared() const;

  private:
    seating & all;
    const int index;
    const int n_seats;
    int       processor = 0;

#ifdef __linux__
    cpu_set_t allowed;
    bool      has_moved = false;
    bool      has_room  = true;

    void note_processor();
#endif

    bool is_shared_with_first(int n_threads) const;
};

}  // namespace dspark
