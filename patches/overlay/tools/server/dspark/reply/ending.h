// How a reply ends: its last bytes, its check, and what the client is told about the cause.
#pragma once

#include "server-task.h"

namespace dspark {

class finished_reply final : public server_task_result_cmpl_final {
  public:
    // The other two count for a stream, whose result has no text.
    finished_reply(server_task_result_cmpl_final && result, const common_chat_input & streamed, size_t n_sent_bytes);

    // Throws for a reply that breaks its schema.
    void update(task_result_state & state) override;

    json to_json() override;

    bool has_looped      = false;
    bool is_thinking_cut = false;

  private:
    void check();
    void leave_out_prefill();
    int  count_thinking() const;
    void add_notices(json & reply) const;

    common_chat_input generated;  // all of the reply, streamed or not
    int               n_thinking = 0;
};

}  // namespace dspark
