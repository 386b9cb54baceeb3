#include "seat.h"

#include <algorithm>

namespace dspark {

seat::seat(seating & all, int index, int n_threads) :
    all(all),
    index(index),
    n_seats(std::min(n_threads, seating::N_SEATS)) {}

bool seat::is_shared_with_first(int n_threads) const {
    for (int other = 0; other < n_threads; ++other) {
        if (other != index && all.processors[other].load(std::memory_order_relaxed) == processor) {
            return true;
        }
    }
    return false;
}

bool seat::may_be_shared() const {
    return processor == 0 || is_shared_with_first(n_seats);
}

#ifdef __linux__

seat::~seat() {
    if (processor != 0) {
        all.processors[index].store(0, std::memory_order_relaxed);
    }
    if (has_moved) {
        sched_setaffinity(0, sizeof(allowed), &allowed);
    }
}

void seat::note_processor() {
    processor = sched_getcpu() + 1;
    if (all.processors[index].load(std::memory_order_relaxed) != processor) {
        all.processors[index].store(processor, std::memory_order_relaxed);
    }
}

void seat::keep_apart() {
    if (n_seats == 1 || index >= n_seats) {
        return;
    }
    note_processor();
    if (!has_room || processor == 0 || !is_shared_with_first(index)) {
        return;
    }
    if (!has_moved && sched_getaffinity(0, sizeof(allowed), &allowed) != 0) {
        has_room = false;
        return;
    }
    cpu_set_t vacant = allowed;
    for (int other = 0; other < n_seats; ++other) {
        if (const int taken = all.processors[other].load(std::memory_order_relaxed)) {
            CPU_CLR(taken - 1, &vacant);
        }
    }
    has_room = CPU_COUNT(&vacant) > 0 && sched_setaffinity(0, sizeof(vacant), &vacant) == 0;
    has_moved |= has_room;
    note_processor();
}

#else

seat::~seat() = default;

void seat::keep_apart() {}

#endif

}  // namespace dspark
