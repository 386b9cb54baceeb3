// Moves slots to and from the prompt store. Included in server_context_impl, whose slots are private to its file.

dspark::prompt_store prompt_store;

static bool may_store(const server_task & task) {
    return task.need_sampling() && task.params.cache_prompt && task.params.store_prompt;
}

// The slot's last task does not decide: one that was refused or cancelled early leaves the tokens of the one before it.
void keep_prompt(const server_slot & slot) {
    constexpr int MIN_TOKENS = 128;

    if (!prompt_store.is_on() || slot.is_processing() || slot.prompt.n_tokens() < MIN_TOKENS || !slot.prompt.may_store) {
        return;
    }
    const llama_tokens tokens = slot.prompt.tokens.get_text_tokens();
    prompt_store.keep(tokens, [&](const std::string & file) {
        size_t n_written = 0;
        return llama_state_seq_save_file(ctx_tgt, file.c_str(), slot.id, tokens.data(), tokens.size()) != 0 &&
               save_slot_checkpoints(file, slot, n_written) && save_slot_draft(file, slot, n_written);
    });
}

// When the server sleeps or stops. Only in the second case can requests still be running, and they end here.
void keep_prompts() {
    if (sleeping) {
        return;
    }
    for (server_slot & slot : slots) {
        if (!slot.is_parked()) {
            slot.release();
            keep_prompt(slot);
        }
    }
    for (server_slot & slot : slots) {
        if (slot.is_parked()) {
            resume(slot);
            slot.release();
            keep_prompt(slot);
        }
    }
}

void load_prompt(server_slot & slot, const dspark::prompt_store::entry & entry) {
    const std::string file = entry.file.u8string();
    llama_tokens      tokens(entry.n_tokens);
    size_t            n_tokens = 0;

    slot.prompt_clear();
    if (!free_cells(entry.n_tokens)) {
        return;
    }
    const size_t n_read = llama_state_seq_load_file(ctx_tgt, file.c_str(), slot.id, tokens.data(), tokens.size(), &n_tokens);
    if (n_read == 0 || n_tokens != tokens.size()) {
        std::error_code ignored;
        std::filesystem::remove(entry.file, ignored);  // or it would stand in for a good copy
        slot.prompt_clear();
        return;
    }
    slot.prompt.tokens.insert(tokens);
    load_slot_draft(file, n_read + load_slot_checkpoints(file, n_read, slot), slot);
}

// Before a task starts: keeps what it would overwrite, and loads what serves it better.
void exchange_prompt(server_slot & slot, const server_task & task) {
    constexpr size_t MIN_GAIN = 32;  // fewer tokens are computed as soon as read

    if (!prompt_store.is_on()) {
        return;
    }
    const bool   is_reusing = task.need_sampling() && task.params.cache_prompt;
    const size_t n_shared   = is_reusing ? slot.prompt.tokens.get_common_prefix(task.tokens) : 0;
    const auto   better     = is_reusing ? prompt_store.find(task.tokens.get_text_tokens(), n_shared + MIN_GAIN) : std::nullopt;

    if (2 * n_shared < slot.prompt.tokens.size() || !may_store(task)) {
        keep_prompt(slot);
    }
    if (better && better->n_tokens < static_cast<size_t>(slot.n_ctx)) {
        load_prompt(slot, *better);
    }
}
