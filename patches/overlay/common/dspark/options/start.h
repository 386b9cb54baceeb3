// Spares a start the trial step with which llama.cpp asks whether a context can forget its latest tokens.
#pragma once

#include "llama.h"

#include <string_view>

namespace dspark {

// A Llama model's KV cache always can.
inline bool can_always_remove_tokens(const llama_context * ctx) {
    char arch[16] = {};
    llama_model_meta_val_str(llama_get_model(ctx), "general.architecture", arch, sizeof(arch));
    return std::string_view(arch) == "llama";
}

}  // namespace dspark
