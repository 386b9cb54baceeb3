#include "stop-strings.h"

namespace dspark {

// The size of `said` while the model thinks. The space that follows the thinking is not part of the answer either.
static size_t answer_start(const llama_context * ctx, const task_params & params, std::string_view said) {
    constexpr const char *         SPACE    = " \t\r\n";
    constexpr size_t               NOWHERE  = std::string::npos;
    const common_params_sampling & sampling = params.sampling;
    if (params.antiprompt.empty() || sampling.reasoning_budget_start.empty()) {
        return 0;
    }
    const auto spelt = [&](const llama_tokens & tag) {
        return string_strip(common_detokenize(ctx, tag, true));
    };
    const auto end_of_thinking = [&](std::string_view text) {
        size_t end = NOWHERE;
        for (const llama_tokens & tokens : sampling.reasoning_budget_end) {
            const std::string tag = spelt(tokens);
            const size_t      at  = text.find(tag);
            end                   = at == NOWHERE ? end : std::min(end, at + tag.size());
        }
        return end;
    };
    const auto skip_space = [&](size_t from) {
        return std::min(said.find_first_not_of(SPACE, from), said.size());
    };

    const std::string      opener = spelt(sampling.reasoning_budget_start);
    const std::string_view begun  = sampling.generation_prompt;
    const size_t           opened = begun.find(opener);
    const bool             thinks = opened == NOWHERE ? string_starts_with(said.substr(skip_space(0)), opener) :
                                                        end_of_thinking(begun.substr(opened)) == NOWHERE;
    return thinks ? skip_space(end_of_thinking(said)) : 0;
}

std::optional<stop_string> first_stop_string(const llama_context * ctx,
                                             const task_params &   params,
                                             std::string_view      said,
                                             size_t                n_unsent) {
    const size_t unsent = said.size() - n_unsent, from = std::max(unsent, answer_start(ctx, params, said));

    std::optional<stop_string> first;
    for (const std::string & text : params.antiprompt) {
        const size_t at = text.empty() ? said.npos : said.find(text, from);
        if (at != said.npos && (!first || at - unsent < first->offset)) {
            first = { text, at - unsent };
        }
    }
    return first;
}

}  // namespace dspark
