// The hooks of the thread that runs the model: its life, its slots, and each reply's tokens.
#include "dspark/draft/rounds.h"
#include "dspark/guards/model-files.h"
#include "dspark/hooks.h"
#include "dspark/prompt/chat-rules.h"
#include "dspark/reply/ending.h"
#include "dspark/reply/loop.h"
#include "dspark/reply/stop-strings.h"
#include "dspark/slots/kept-prompts.h"
#include "dspark/slots/own-spelling.h"

#include <algorithm>

namespace dspark {

struct loaded_model {
    loaded_model(slot_table given, const common_params & params) :
        table(std::move(given)),
        context(table),
        prompts(table, context, params),
        loops(table.slots.size()),
        runners(hooks::runners_of(table.speculative)),
        vocab(llama_model_get_vocab(llama_get_model(table.target))) {
        for (round_runner * runner : runners) {
            runner->attach(table.target);
        }
    }

    slot & operator[](int id) const { return *table.slots[id]; }

    const slot_table                  table;
    shared_context                    context;
    kept_prompts                      prompts;
    std::vector<loop_guard>           loops;
    const std::vector<round_runner *> runners;
    const llama_vocab * const         vocab;
};

server_hooks server;

namespace {

model_files served_files;

// The Python half looks for the last words of this line.
void warn_of_lost_draft(const common_params & params) {
    SRV_WRN("failed to load draft model, '%s'; continuing without the draft\n",
            params.speculative.draft.mparams.path.c_str());
}

}  // namespace

void server_hooks::draft_failed(common_params & params) {
    params.speculative.types = { COMMON_SPECULATIVE_TYPE_NONE };
}

void server_hooks::adopt(slot_table table, const common_params & params) {
    if (params.speculative.has_dft() && !table.speculative) {
        warn_of_lost_draft(params);
    }
    served_files.remember(params);
    std::atomic_store(&model, std::make_shared<loaded_model>(std::move(table), params));
}

void server_hooks::before_unloading() {
    if (model) {
        model->prompts.keep_all();
        std::atomic_store(&model, {});
    }
}

void server_hooks::before_waking() const {
    served_files.require_intact();
}

prompt_store server_hooks::current_store(const common_params & params) const {
    const auto loaded = std::atomic_load(&model);
    return loaded ? loaded->prompts.store : prompt_store(params);
}

bool server_hooks::must_wait(const server_task & task) {
    return model->context.must_wait(task);
}

void server_hooks::before_launch(int slot, const server_task & task) {
    model->prompts.exchange((*model)[slot], task);
}

// A task with several replies has started in several slots.
void server_hooks::after_launch() {
    for (const auto & each : model->table.slots) {
        for (round_runner * rounds : model->runners) {
            if (each->is_running() && each->reply().stats.n_gen == 0) {
                const task_params & params = each->task().params;
                rounds->introduce(each->id, { each->sampler(), &params.sampling, params.dspark.api_key,
                                              params.cache_prompt, may_keep(each->task()) });
            }
        }
    }
    model->context.wake_next_task();
}

void server_hooks::before_purging(int slot) {
    model->prompts.keep((*model)[slot]);
}

void server_hooks::before_step() {
    if (model) {
        model->context.wake_next_task();
        model->context.share();
    }
}

void server_hooks::released(int id) {
    slot & ended = (*model)[id];
    for (round_runner * rounds : model->runners) {
        rounds->end(id, ended.prompt.tokens.pos_next());
    }
    model->context.forget(ended);
    model->prompts.note_end(ended);
    model->loops[id] = {};
}

// By number, the last slot's prompt would wait while the first get new ones.
std::vector<int> server_hooks::ids_by_arrival() const {
    std::vector<int> ids;
    for (const auto & each : model->table.slots) {
        if (each->is_running()) {
            ids.push_back(each->id);
        }
    }
    std::sort(ids.begin(), ids.end(), [&](int a, int b) { return (*model)[a].task().id < (*model)[b].task().id; });
    return ids;
}

int server_hooks::draft_limit(int id) const {
    const slot &        writing = (*model)[id];
    const task_params & params  = writing.task().params;
    // Verifying keeps no probabilities from after the sampler chain.
    if (params.post_sampling_probs && params.sampling.n_probs > 0) {
        return 0;
    }
    // One less than llama.cpp allows, or it would find the context full at the first accepted token.
    return std::min(writing.n_ctx - writing.prompt.n_tokens() - 3, params.dspark.draft_limit);
}

bool server_hooks::is_reply_text(llama_token token) const {
    return dspark::is_reply_text(model->vocab, token);
}

bool server_hooks::takes_token(int id, llama_token token) {
    slot &               writing = (*model)[id];
    const reply_progress reply   = writing.reply();
    // Clients ask for no tokens to fill the cache, or to get an echo.
    if (reply.max_tokens == 0) {
        reply.stats.n_gen = 0;
        reply.stop        = STOP_TYPE_LIMIT;
        reply.goes_on     = false;
        return false;
    }
    const int n_written = reply.stats.n_gen, n_left = writing.n_ctx - writing.task().n_tokens() - n_written;
    if (model->loops[id].add(token, writing.task(), llama_get_model(model->table.target), n_left)) {
        reply.max_tokens = n_written;
    }
    return true;
}

size_t server_hooks::find_stop_string(int id, const std::string & unsent) {
    const reply_progress reply = (*model)[id].reply();
    const auto           found =
        first_stop_string(model->table.target, (*model)[id].task().params, reply.generated.text, unsent.size());
    if (!found) {
        return std::string::npos;
    }
    reply.stop        = STOP_TYPE_WORD;
    reply.stop_string = found->text;
    reply.goes_on     = false;
    return found->offset;
}

std::unique_ptr<server_task_result> server_hooks::finish_reply(int                                            id,
                                                               std::unique_ptr<server_task_result_cmpl_final> result) {
    slot &               ended = (*model)[id];
    const reply_progress reply = ended.reply();
    past_replies.note(id, ended.task(), ended.prompt.tokens);

    auto finished        = std::make_unique<finished_reply>(std::move(*result), reply.generated, reply.n_sent_bytes);
    finished->has_looped = model->loops[id].is_found && reply.stop == STOP_TYPE_LIMIT && !finished->truncated;
    finished->is_thinking_cut = ended.sampler() && hooks::parts_of(ended.sampler()).has_cut_thinking;
    return finished;
}

}  // namespace dspark
