// Keeps what a new task would overwrite, in another slot or in the prompt store, and brings it back.
#pragma once

#include "prompt-store.h"
#include "shared-context.h"

#include <set>

namespace dspark {

// Later requests, and the disk, may hold what this one reads and writes.
bool may_keep(const server_task & task);

class kept_prompts {
  public:
    kept_prompts(const slot_table & table, shared_context & context, const common_params & params) :
        store(params),
        table(table),
        context(context),
        allowed(table.slots.size()) {}

    const prompt_store store;

    // Before a task starts: keeps what it would overwrite, and loads what serves it better.
    void exchange(slot & chosen, const server_task & task);

    // As its request ends, while it still has its task.
    void note_end(slot & ended);

    void keep(const slot & idle) const;

    // When the server sleeps or stops. Only in the second case can requests still be running, and they end here.
    void keep_all();

  private:
    void load(slot & chosen, const prompt_store::entry & entry) const;
    bool would_lose_conversation(const slot & chosen, size_t n_shared) const;
    bool copy_aside(const slot & chosen);

    const slot_table & table;
    shared_context &   context;

    // By slot, the tokens of the last request that let them be kept. A slot is kept only while it holds just these.
    std::vector<llama_tokens> allowed;

    std::set<int> sharing;  // the slots that may have cells in common with another
};

}  // namespace dspark
