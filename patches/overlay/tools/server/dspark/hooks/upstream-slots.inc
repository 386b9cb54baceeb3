// Shows llama.cpp's slots to our code. Included by server-context.cpp, to which their type is private.
#include "dspark/slots/slot.h"

namespace dspark {

class upstream_slot final : public slot {
  public:
    upstream_slot(server_context_impl & context, server_slot & own) :
        slot(own.id, own.n_ctx, own.prompt),
        context(context),
        own(own) {}

    static slot_table table_of(server_context_impl & context, const std::function<void(int)> & on_release) {
        slot_table table = { {},
                             context.params_base,
                             context.ctx_tgt,
                             context.ctx_dft,
                             context.spec.get(),
                             context.n_ctx,
                             context.queue_tasks,
                             [&context] { return context.try_clear_idle_slots(); } };
        for (server_slot & own : context.slots) {
            table.slots.push_back(std::make_unique<upstream_slot>(context, own));
            own.callback_on_reset = [on_release, theirs = own.callback_on_reset](const server_slot & ended) {
                on_release(ended.id);
                theirs(ended);
            };
            own.callback_on_release = [](int) {
            };  // it would wake a waiting task out of turn
        }
        return table;
    }

    phase state() const override {
        return own.state == SLOT_STATE_IDLE       ? IDLE :
               own.state == SLOT_STATE_GENERATING ? WRITING :
               own.state == SLOT_STATE_WAIT_OTHER ? WAITING :
                                                    READING;
    }

    const server_task & task() const override { return *own.task; }

    common_sampler * sampler() const override { return own.smpl.get(); }

    reply_progress reply() override {
        return { own.generated, own.n_sent_text,   own.stats,         own.n_predict_max,
                 own.stop,      own.stopping_word, own.has_next_token };
    }

    bool has_unverified_draft() const override { return !own.spec_draft.empty(); }

    void pause() override {
        own.mem.seq_rm(id, -1, -1);
        own.state = SLOT_STATE_WAIT_OTHER;
    }

    void unpause() override { own.state = SLOT_STATE_GENERATING; }

    void release() override { own.release(); }

    void fail(const std::string & message) override {
        context.send_error(own, message);
        own.release();
    }

    void clear_prompt() override { own.prompt_clear(); }

    bool save(const std::string & file) const override {
        const llama_tokens tokens    = prompt.tokens.get_text_tokens();
        size_t             n_written = 0;
        return llama_state_seq_save_file(context.ctx_tgt, file.c_str(), id, tokens.data(), tokens.size()) != 0 &&
               context.save_slot_checkpoints(file, own, n_written) && context.save_slot_draft(file, own, n_written);
    }

    bool load(const std::string & file, size_t n_tokens) override {
        llama_tokens tokens(n_tokens);
        const size_t n_read =
            llama_state_seq_load_file(context.ctx_tgt, file.c_str(), id, tokens.data(), tokens.size(), &n_tokens);
        if (n_read == 0 || n_tokens != tokens.size()) {
            return false;
        }
        prompt.tokens.insert(tokens);
        context.load_slot_draft(file, n_read + context.load_slot_checkpoints(file, n_read, own), own);
        return true;
    }

  private:
    server_context_impl & context;
    server_slot &         own;
};

void server_hooks::after_loading(server_context_impl & context, const common_params & params) {
    adopt(upstream_slot::table_of(context, [this](int id) { released(id); }), params);
}

}  // namespace dspark
