// Work that loading a vocabulary can skip. It would otherwise be a third of the time to a model's first token.
#include "dspark/hooks.h"
#include "llama-model-loader.h"
#include "llama-vocab.h"

#include <algorithm>

namespace dspark {

std::optional<bare_vocabulary> hooks::draft_vocabulary(llama_model_loader & loader) {
    constexpr uint32_t LEAST_TOKENS = 256;  // llama.cpp's default ids of special tokens must exist

    bare_vocabulary bare = {};
    if (loader.get_arch() != LLM_ARCH_DFLASH || !loader.get_arr_n(LLM_KV_TOKENIZER_LIST, bare.n_tokens, false) ||
        !loader.get_key(LLM_KV_TOKENIZER_MASK_ID, bare.mask, false)) {
        return {};
    }
    return bare.n_tokens >= LEAST_TOKENS && bare.mask < bare.n_tokens ? std::optional(bare) : std::nullopt;
}

size_t named_tokens::count(const std::string & text) const {
    return std::count_if(begin(), end(), [&](const auto & token) { return token.first == text; });
}

named_tokens hooks::possible_markers(const std::unordered_map<std::string, llama_token> & ids,
                                     const std::function<bool(llama_token)> &             is_control) {
    named_tokens markers;
    for (const auto & [text, token] : ids) {
        if (text.find_first_of("<[") != text.npos || is_control(token)) {
            markers.emplace_back(text, token);
        }
    }
    return markers;
}

}  // namespace dspark
