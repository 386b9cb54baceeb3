// Notices a reply that repeats itself exactly, for longer than its prompt, its grammar or a table gives it cause to.
#pragma once

#include "sampling.h"

#include <array>
#include <optional>

struct server_task;

namespace dspark {

class loop_guard {
  public:
    // Takes the reply's next token. `n_left` more fit in the context.
    bool add(llama_token token, const server_task & task, const llama_model * model, int n_left);

    bool is_found = false;

  private:
    static constexpr int MAX_PERIOD = 512;

    // The latest tokens, as far as they are one passage over and over.
    struct repetition {
        int n_equal  = 0;  // to the token a period before
        int n_spared = 0;  // it is not judged again until it is this long
    };

    int spared_length(int period, const server_task & task, const llama_model * model, int n_left);
    int copied_repeats(const std::string & passage, const server_task & task, const llama_vocab * vocab);
    int required_end(int period, const server_task & task, const llama_model * model, int n_left);

    llama_tokens                       reply;
    std::array<repetition, MAX_PERIOD> by_period = {};

    // Made when first needed, which for most replies is never.
    std::optional<std::string> prompt;
    common_sampler_ptr         unused_sampler;
};

}  // namespace dspark
