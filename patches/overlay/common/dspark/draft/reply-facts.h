// What the server tells the drafts about a reply, before its first token.
#pragma once

#include <string>

struct common_params_sampling;
struct common_sampler;

namespace dspark {

// The pointers last until the reply ends.
struct reply_facts {
    common_sampler *               sampler  = nullptr;  // the target's, which has accepted every token so far
    const common_params_sampling * sampling = nullptr;

    std::string owner;               // the request's API key, if the server has any
    bool        may_reuse = false;   // "cache_prompt": the request may profit from earlier ones
    bool        may_keep  = false;   // that and "store_prompt": later requests may profit from it
};

}  // namespace dspark
