#include "request-limits.h"

#include <algorithm>

#ifdef __GLIBC__
#    include <malloc.h>
#endif

namespace dspark {

static void require_limit(bool is_kept, const char * refusal) {
    if (!is_kept) {
        throw std::invalid_argument(refusal);
    }
}

// A reply holds all of its log-probabilities until it ends.
static void check_logprobs(const task_params & params, size_t n_prompts, int n_ctx) {
    const int    n_tokens = params.n_predict < 0 ? n_ctx : std::min(params.n_predict, n_ctx);
    const double n_values = double(params.sampling.n_probs) * n_tokens * params.n_cmpl * n_prompts;
    require_limit(
        params.sampling.n_probs <= 20 || n_values <= 200'000,
        "top_logprobs (or n_probs) may be above 20 only if, times max_tokens and the number of replies, it is "
        "at most 200,000. Lower one of them.");
}

void check_limits(task_params & params, const json & request, size_t n_prompts, int n_ctx) {
    common_params_sampling & sampling = params.sampling;
    check_logprobs(params, n_prompts, n_ctx);

    size_t n_word_bytes = 0;
    for (const std::string & stop : params.antiprompt) {
        n_word_bytes += stop.size() + 1;
    }
    for (const common_grammar_trigger & trigger : sampling.grammar_triggers) {
        n_word_bytes += trigger.value.size() + 1;
        require_limit(
            trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_WORD || trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_TOKEN,
            "grammar_triggers may hold words and tokens, but no patterns, whose time cannot be bounded.");
    }
    require_limit(n_word_bytes <= 65536, "stop and grammar_triggers may hold at most 64 KiB of text together.");
    require_limit(sampling.samplers.size() <= 32, "samplers may name at most 32 samplers.");
    // Each one searches the vocabulary for every sequence breaker.
    require_limit(std::count(sampling.samplers.begin(), sampling.samplers.end(), COMMON_SAMPLER_TYPE_DRY) <= 1,
                  "samplers may name dry only once.");

    if (n_prompts > 1) {
        size_t n_bytes = common_grammar_value(sampling.grammar).size();
        for (const auto & [key, value] : request.items()) {
            n_bytes += key == "prompt" ? 0 : key.size() + value.dump_safe().size();
        }
        require_limit(n_prompts <= 1024 && n_prompts * n_bytes <= 16 << 20,
                      "A request may hold at most 1,024 prompts, and 16 MiB once its settings and grammar are counted "
                      "for each. Send fewer prompts at a time.");
    }

    // Their memory is taken at once. No sampler sees more than a prompt and a reply.
    sampling.penalty_last_n     = std::min(sampling.penalty_last_n, 2 * n_ctx);
    sampling.dry_penalty_last_n = std::min(sampling.dry_penalty_last_n, 2 * n_ctx);
}

// Once glibc has seen a large block, it keeps up to 64 MB for every thread. The threshold is above a sampler's list of
// tokens, which is copied too often to be mapped each time.
void release_large_blocks() {
#ifdef __GLIBC__
    mallopt(M_MMAP_THRESHOLD, 3200 << 10);
    mallopt(M_TRIM_THRESHOLD, 8 << 20);
#endif
}

}  // namespace dspark
