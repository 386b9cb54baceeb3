// What we need of llama.cpp's slots, whose type is private to one of its files. hooks/upstream-slots.inc supplies it.
#pragma once

#include "server-slot-sched.h"
#include "server-task.h"

struct server_queue;

namespace dspark {

// The fields in which a slot keeps its reply so far.
struct reply_progress {
    common_chat_input & generated;
    const size_t &      n_sent_bytes;
    server_slot_stats & stats;
    int32_t &           max_tokens;  // -1 for any number
    stop_type &         stop;
    std::string &       stop_string;
    bool &              goes_on;
};

class slot {
  public:
    enum phase { IDLE, READING, WRITING, WAITING };

    slot(int id, int n_ctx, server_prompt & prompt) : id(id), n_ctx(n_ctx), prompt(prompt) {}

    virtual ~slot() = default;

    const int       id;
    const int       n_ctx;
    server_prompt & prompt;  // the tokens in its cells, with those of the reply

    bool is_running() const { return state() != IDLE; }

    virtual phase               state() const                = 0;
    virtual const server_task & task() const                 = 0;  // unless it is idle
    virtual common_sampler *    sampler() const              = 0;
    virtual reply_progress      reply()                      = 0;
    virtual bool                has_unverified_draft() const = 0;

    // A slot that was writing waits without its cells, and later writes again.
    virtual void pause()   = 0;
    virtual void unpause() = 0;

    virtual void release()                         = 0;
    virtual void fail(const std::string & message) = 0;
    virtual void clear_prompt()                    = 0;

    // In llama.cpp's slot file, with the draft's state.
    virtual bool save(const std::string & file) const            = 0;
    virtual bool load(const std::string & file, size_t n_tokens) = 0;
};

struct slot_table {
    std::vector<std::unique_ptr<slot>> slots;  // by their ids

    const common_params & params;
    llama_context *       target;
    llama_context *       draft;    // may be null, as may the next
    common_speculative *  speculative;
    int                   n_cells;  // that all slots share
    server_queue &        queue;

    // False if there is none to purge.
    std::function<bool()> purge_idle_slot;
};

}  // namespace dspark
