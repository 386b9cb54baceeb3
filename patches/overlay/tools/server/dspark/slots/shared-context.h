// Lets requests share one context, where stock fails them all once it is full. A request waits for room before it
// starts, and one that outgrows the room is parked in host memory until there is more.
#pragma once

#include "slot.h"
#include "waiting-line.h"

#include <map>

namespace dspark {

class shared_context {
  public:
    explicit shared_context(const slot_table & table);

    bool must_wait(const server_task & task) const;

    // Before each step, and after each start, since there may be room for several.
    void wake_next_task() const;

    // Before each step: parks and resumes.
    void share();

    // Purges idle slots until that many cells are free.
    bool free_cells(int n_cells) const;

    bool is_parked(const slot & tested) const { return parked.count(tested.id); }

    void resume(slot & waiting);

    // Its request is over.
    void forget(slot & ended);

  private:
    struct parked_state {
        std::vector<uint8_t> target, draft;
    };

    int  cells_of(const slot & running) const;
    int  cells_in_use() const;
    int  cells_taken() const;
    bool has_room(int n_cells) const;
    bool could_fit(const server_task & task) const;
    bool lacks_room(const server_task & task) const;
    bool is_in_line(const server_task & task) const;
    void park(slot & writing);

    const slot_table &          table;
    const waiting_line          line;
    std::map<int, parked_state> parked;
};

}  // namespace dspark
