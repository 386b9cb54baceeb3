#include "shared-context.h"

#include "dspark/draft/rounds.h"

#include <algorithm>

namespace dspark {

namespace {

std::vector<uint8_t> state_of(llama_context * ctx, llama_seq_id seq) {
    std::vector<uint8_t> state(ctx ? llama_state_seq_get_size(ctx, seq) : 0);
    if (ctx && llama_state_seq_get_data(ctx, state.data(), state.size(), seq) != state.size()) {
        throw std::runtime_error("its state could not be copied");
    }
    return state;
}

}  // namespace

shared_context::shared_context(const slot_table & table) :
    table(table),
    line(table.queue, [this](const server_task & task) { return is_in_line(task); }) {}

// Through its next step.
int shared_context::cells_of(const slot & running) const {
    const bool has_reply = running.state() == slot::WRITING || is_parked(running);
    return (has_reply ? running.prompt.n_tokens() : running.task().n_tokens()) + 1 +
           common_speculative_n_max(table.speculative);
}

int shared_context::cells_in_use() const {
    int total = 0;
    for (const auto & each : table.slots) {
        total += each->is_running() && each->state() != slot::WAITING ? cells_of(*each) : 0;
    }
    return total;
}

// A slot that has just started still holds what its last request left, and a stored prompt could not be loaded there.
int shared_context::cells_taken() const {
    int total = cells_in_use();
    for (const auto & each : table.slots) {
        total += each->state() == slot::READING ? std::max(0, each->prompt.n_tokens() - cells_of(*each)) : 0;
    }
    return total;
}

// With some to spare, or a request would be parked as soon as it runs.
bool shared_context::has_room(int n_cells) const {
    constexpr int SPARE = 64;

    const int used = cells_taken();
    return !table.params.kv_unified || used == 0 || used + n_cells + SPARE <= table.n_cells;
}

bool shared_context::free_cells(int n_cells) const {
    const auto n_held = [&] {
        int total = cells_taken();
        for (const auto & each : table.slots) {
            total += each->is_running() ? 0 : each->prompt.n_tokens();
        }
        return total;
    };
    while (table.params.kv_unified && n_held() + n_cells > table.n_cells) {
        if (!table.purge_idle_slot()) {
            return false;
        }
    }
    return true;
}

// One that waits for a certain busy slot holds up nobody else.
bool shared_context::is_in_line(const server_task & task) const {
    const bool is_slot_action = task.type == SERVER_TASK_TYPE_SLOT_SAVE || task.type == SERVER_TASK_TYPE_SLOT_RESTORE ||
                                task.type == SERVER_TASK_TYPE_SLOT_ERASE;
    const int  wanted         = is_slot_action ? task.slot_action.id_slot : task.id_slot;
    return wanted == -1 || !table.slots[wanted % table.slots.size()]->is_running();
}

// A prompt that could never fit goes ahead, to be refused at once.
bool shared_context::could_fit(const server_task & task) const {
    return task.n_tokens() < table.slots[0]->n_ctx;
}

bool shared_context::lacks_room(const server_task & task) const {
    return task.need_sampling() && could_fit(task) && (!parked.empty() || !has_room(task.n_tokens()));
}

// If small requests could pass, they would keep a large one waiting for ever.
bool shared_context::must_wait(const server_task & task) const {
    return lacks_room(task) || (could_fit(task) && line.has_older(task));
}

void shared_context::wake_next_task() const {
    const size_t n_free =
        std::count_if(table.slots.begin(), table.slots.end(), [](const auto & each) { return !each->is_running(); });
    line.wake_first([&](const server_task & task) { return task.child_tasks.size() < n_free && !lacks_room(task); });
}

void shared_context::park(slot & writing) {
    SRV_WRN("the context is full; slot %d is waiting for room with %d tokens\n", writing.id, writing.prompt.n_tokens());
    for (round_runner * rounds : hooks::runners_of(table.speculative)) {
        rounds->end(writing.id, writing.prompt.tokens.pos_next());
    }
    try {
        parked[writing.id] = { state_of(table.target, writing.id), state_of(table.draft, writing.id) };
        writing.pause();
    } catch (const std::exception & error) {
        writing.fail(std::string("failed to set a request aside: ") + error.what());
    }
}

void shared_context::resume(slot & waiting) {
    const parked_state & state = parked.at(waiting.id);
    free_cells(waiting.prompt.n_tokens());
    if (llama_state_seq_set_data(table.target, state.target.data(), state.target.size(), waiting.id) == 0) {
        return waiting.fail("failed to resume a request that had waited for room");
    }
    if (table.draft) {
        llama_state_seq_set_data(table.draft, state.draft.data(), state.draft.size(), waiting.id);
    }
    parked.erase(waiting.id);
    waiting.unpause();
    common_speculative_begin(table.speculative, waiting.id, waiting.prompt.tokens.get_text_tokens());
    wake_next_task();
}

void shared_context::forget(slot & ended) {
    if (parked.erase(ended.id)) {
        ended.clear_prompt();
    }
}

// The shortest reply is the cheapest to move.
void shared_context::share() {
    while (table.params.kv_unified && cells_in_use() > table.n_cells) {
        slot * shortest = nullptr;
        for (const auto & each : table.slots) {
            const bool can_park = each->state() == slot::WRITING && each->task().type == SERVER_TASK_TYPE_COMPLETION &&
                                  !each->has_unverified_draft() && cells_of(*each) < cells_in_use();
            if (can_park && (!shortest || cells_of(*each) < cells_of(*shortest))) {
                shortest = each.get();
            }
        }
        if (!shortest) {
            break;
        }
        park(*shortest);
    }
    for (const auto & each : table.slots) {
        if (is_parked(*each) && has_room(cells_of(*each))) {
            resume(*each);
        }
    }
}

}  // namespace dspark
