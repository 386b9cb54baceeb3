// The fields of a completion that llama.cpp does not know, as each of its tasks carries them.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

namespace dspark {

class reply_check;

struct request_settings {
    int32_t loop_limit   = 0;                    // tokens of exact repetition that end the reply; 0 for no limit
    int32_t draft_limit  = INT32_MAX;            // tokens in a round's draft; 0 turns it off
    bool    store_prompt = true;                 // the prompt and the reply may be written to disk

    std::string                        api_key;  // empty if the server has none
    std::shared_ptr<const reply_check> check;
};

}  // namespace dspark
