#include "kept-prompts.h"

namespace dspark {

bool may_keep(const server_task & task) {
    return task.need_sampling() && task.params.cache_prompt && task.params.dspark.store_prompt;
}

// A request that was refused or cancelled early leaves the tokens of the one before it.
void kept_prompts::note_end(slot & ended) {
    const server_tokens & held = ended.prompt.tokens;
    if (store.is_on() && may_keep(ended.task()) &&
        (ended.reply().stats.n_gen > 0 || held.get_common_prefix(ended.task().tokens) == held.size())) {
        allowed[ended.id] = held.get_text_tokens();
    }
}

void kept_prompts::keep(const slot & idle) const {
    constexpr size_t MIN_TOKENS = 128;

    const llama_tokens & tokens = allowed[idle.id];
    if (!idle.is_running() && tokens.size() >= MIN_TOKENS && tokens == idle.prompt.tokens.get_text_tokens()) {
        store.keep(tokens, [&](const std::string & file) { return idle.save(file); });
    }
}

void kept_prompts::keep_all() {
    for (const bool was_parked : { false, true }) {
        for (const auto & each : table.slots) {
            if (context.is_parked(*each) == was_parked) {
                was_parked ? context.resume(*each) : void();
                each->release();
                keep(*each);
            }
        }
    }
}

void kept_prompts::load(slot & chosen, const prompt_store::entry & entry) const {
    chosen.clear_prompt();
    if (context.free_cells(entry.n_tokens) && !chosen.load(entry.file.u8string(), entry.n_tokens)) {
        std::error_code ignored;
        std::filesystem::remove(entry.file, ignored);  // or it would stand in for a good copy
        chosen.clear_prompt();
    }
}

void kept_prompts::exchange(slot & chosen, const server_task & task) {
    constexpr size_t MIN_GAIN = 32;  // fewer tokens are computed as soon as read

    if (!store.is_on()) {
        return;
    }
    const bool   is_reusing = task.need_sampling() && task.params.cache_prompt;
    const size_t n_shared   = is_reusing ? chosen.prompt.tokens.get_common_prefix(task.tokens) : 0;
    const auto   better = is_reusing ? store.find(task.tokens.get_text_tokens(), n_shared + MIN_GAIN) : std::nullopt;

    if (2 * n_shared < chosen.prompt.tokens.size() || !may_keep(task)) {
        keep(chosen);
    }
    if (better && better->n_tokens < static_cast<size_t>(chosen.n_ctx)) {
        load(chosen, *better);
    }
}

}  // namespace dspark
