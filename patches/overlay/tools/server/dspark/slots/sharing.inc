// Lets requests share one context, where stock fails them all once it is full. Included in server_context_impl.

// What a slot needs through its next step.
int cells_of(const server_slot & slot) const {
    const int n_tokens = slot.state == SLOT_STATE_GENERATING ? slot.prompt.n_tokens() : slot.task->n_tokens();
    return n_tokens + 1 + common_speculative_n_max(spec.get());
}

// For all slots that are running; 0 if there is none.
int cells_in_use() const {
    int total = 0;
    for (const server_slot & slot : slots) {
        total += slot.is_processing() && !slot.is_parked() && slot.state != SLOT_STATE_WAIT_OTHER ? cells_of(slot) : 0;
    }
    return total;
}

// With some to spare, or a request would be set aside as soon as it runs.
bool has_room(int n_cells) const {
    constexpr int SPARE = 64;

    const int used = cells_in_use();
    return !params_base.kv_unified || used == 0 || used + n_cells + SPARE <= n_ctx;
}

// Purges idle slots until that many cells are free.
bool free_cells(int n_cells) {
    const auto n_held = [&] {
        int total = cells_in_use();
        for (const server_slot & slot : slots) {
            total += slot.is_processing() ? 0 : slot.prompt.n_tokens();
        }
        return total;
    };
    while (params_base.kv_unified && n_held() + n_cells > n_ctx) {
        if (!try_clear_idle_slots()) {
            return false;
        }
    }
    return true;
}

// One that waits for a certain busy slot holds up nobody else.
bool is_in_line(const server_task & task) const {
    const bool is_slot_action = task.type == SERVER_TASK_TYPE_SLOT_SAVE || task.type == SERVER_TASK_TYPE_SLOT_RESTORE ||
                                task.type == SERVER_TASK_TYPE_SLOT_ERASE;
    const int  wanted         = is_slot_action ? task.slot_action.id_slot : task.id_slot;
    return wanted == -1 || !slots[wanted % slots.size()].is_processing();
}

// A prompt that could never fit goes ahead, to be refused at once.
bool lacks_room(const server_task & task) const {
    const bool is_any_parked = std::any_of(slots.begin(), slots.end(), [](const auto & slot) { return slot.is_parked(); });
    return task.need_sampling() && task.n_tokens() < slots[0].n_ctx && (is_any_parked || !has_room(task.n_tokens()));
}

// If small requests could pass, they would keep a large one waiting for ever.
bool must_wait(const server_task & task) {
    const auto in_line = [&](const server_task & other) { return is_in_line(other); };
    return lacks_room(task) || (task.n_tokens() < slots[0].n_ctx && queue_tasks.has_older_deferred(task, in_line));
}

// Before each step, and after each start, since there may be room for several.
void wake_next_task() {
    const size_t n_free = std::count_if(slots.begin(), slots.end(), [](const auto & slot) { return !slot.is_processing(); });
    queue_tasks.wake_deferred([&](const server_task & task) { return is_in_line(task); },
                              [&](const server_task & task) { return task.child_tasks.size() < n_free && !lacks_room(task); });
}

// The order in which prompts are read. By number, the last slot's would wait while the first get new ones.
std::vector<server_slot *> slots_by_arrival() {
    std::vector<server_slot *> running;
    for (server_slot & slot : slots) {
        if (slot.is_processing()) {
            running.push_back(&slot);
        }
    }
    std::sort(running.begin(), running.end(), [](const auto * a, const auto * b) { return a->task->id < b->task->id; });
    return running;
}

static std::vector<uint8_t> state_of(llama_context * ctx, llama_seq_id seq) {
    std::vector<uint8_t> state(ctx ? llama_state_seq_get_size(ctx, seq) : 0);
    if (ctx && llama_state_seq_get_data(ctx, state.data(), state.size(), seq) != state.size()) {
        throw std::runtime_error("failed to set a request aside");
    }
    return state;
}

void park(server_slot & slot) {
    SLT_WRN(slot, "the context is full; waiting for room with %d tokens\n", slot.prompt.n_tokens());
    common_speculative_end(spec.get(), slot.id, slot.prompt.tokens.pos_next());
    slot.parked_dft = state_of(ctx_dft, slot.id);
    slot.parked_tgt = state_of(ctx_tgt, slot.id);
    slot.mem.seq_rm(slot.id, -1, -1);
}

void resume(server_slot & slot) {
    free_cells(slot.prompt.n_tokens());
    if (llama_state_seq_set_data(ctx_tgt, slot.parked_tgt.data(), slot.parked_tgt.size(), slot.id) == 0) {
        send_error(slot, "failed to resume a request that had waited for room");
        slot.release();
        return;
    }
    if (ctx_dft) {
        llama_state_seq_set_data(ctx_dft, slot.parked_dft.data(), slot.parked_dft.size(), slot.id);
    }
    slot.unpark();
    common_speculative_begin(spec.get(), slot.id, slot.prompt.tokens.get_text_tokens());
    wake_next_task();
}

// Before each step. The shortest reply is the cheapest to move.
void share_context() {
    while (params_base.kv_unified && cells_in_use() > n_ctx) {
        server_slot * shortest = nullptr;
        for (server_slot & slot : slots) {
            const bool can_park = slot.state == SLOT_STATE_GENERATING && slot.task->type == SERVER_TASK_TYPE_COMPLETION &&
                                  !slot.is_parked() && slot.spec_draft.empty() && cells_of(slot) < cells_in_use();
            if (can_park && (!shortest || cells_of(slot) < cells_of(*shortest))) {
                shortest = &slot;
            }
        }
        if (!shortest) {
            break;
        }
        park(*shortest);
    }
    for (server_slot & slot : slots) {
        if (slot.is_parked() && has_room(cells_of(slot))) {
            resume(slot);
        }
    }
}
