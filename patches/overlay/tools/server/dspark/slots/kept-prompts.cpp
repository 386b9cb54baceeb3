#include "kept-prompts.h"

#include "own-spelling.h"

#include <algorithm>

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
    if (context.free_cells(entry.tokens.size()) && !chosen.load(entry.file.u8string(), entry.tokens.size())) {
        std::error_code ignored;
        std::filesystem::remove(entry.file, ignored);  // or it would stand in for a good copy
        chosen.clear_prompt();
    }
}

// A request with the same system prompt, as for a title or from a second agent, can share most of a slot and still cost
// it a conversation. What one question and its reply leave is not worth a file, and nor is a short tail of a long
// prompt.
bool kept_prompts::would_lose_conversation(const slot & chosen, size_t n_shared) const {
    constexpr int    MIN_TURNS   = 3;
    constexpr size_t MAX_WRITTEN = 32;  // tokens, for each that is saved from being read

    const llama_vocab *   vocab   = llama_model_get_vocab(llama_get_model(table.target));
    const server_tokens & held    = chosen.prompt.tokens;
    int                   n_turns = 0;
    for (size_t at = n_shared; at < held.size(); ++at) {
        n_turns += llama_vocab_is_eog(vocab, held[at]);
    }
    return n_turns >= MIN_TURNS && MAX_WRITTEN * (held.size() - n_shared) >= held.size();
}

// Into the idle slot that is cheapest to write to disk, if that is cheaper than this one. The two share their cells.
bool kept_prompts::copy_aside(const slot & chosen) {
    slot * spare = nullptr;
    for (const auto & each : table.slots) {
        if (!each->is_running() && each->prompt.n_tokens() < (spare ? *spare : chosen).prompt.n_tokens()) {
            spare = each.get();
        }
    }
    if (!spare || !table.params.kv_unified || table.params.ctx_shift) {
        return false;
    }
    keep(*spare);
    spare->clear_prompt();
    for (llama_context * ctx : { table.target, table.draft }) {
        if (ctx) {
            llama_memory_seq_cp(llama_get_memory(ctx), chosen.id, spare->id, -1, -1);
        }
    }
    spare->prompt      = chosen.prompt.clone();
    allowed[spare->id] = allowed[chosen.id];
    sharing.insert({ chosen.id, spare->id });
    past_replies.note_copy(chosen.id, spare->id);
    return true;
}

void kept_prompts::exchange(slot & chosen, const server_task & task) {
    constexpr size_t MIN_GAIN = 32;  // fewer tokens are computed as soon as read

    // That option moves cells, which would spoil them for the other slot.
    if (task.params.n_cache_reuse > 0 && sharing.erase(chosen.id)) {
        chosen.clear_prompt();
    }
    const bool   is_reusing = task.need_sampling() && task.params.cache_prompt;
    const size_t n_shared   = is_reusing ? chosen.prompt.tokens.get_common_prefix(task.tokens) : 0;
    const auto   better =
        is_reusing && store.is_on() ? store.find(task.tokens.get_text_tokens(), n_shared + MIN_GAIN) : std::nullopt;

    const bool ends_conversation = would_lose_conversation(chosen, n_shared);
    const bool may_copy          = task.id_slot == -1 && !task.is_parent() && task.params.n_cache_reuse == 0;
    const bool is_aside          = ends_conversation && may_copy && copy_aside(chosen);
    if (!is_aside && (ends_conversation || 2 * n_shared < chosen.prompt.tokens.size() || !may_keep(task))) {
        keep(chosen);
    }
    if (better && better->tokens.size() < static_cast<size_t>(chosen.n_ctx)) {
        load(chosen, *better);
    }
}

}  // namespace dspark
