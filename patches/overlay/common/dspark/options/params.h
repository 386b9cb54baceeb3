// Settings of our draft path and of our additions to the server.
#pragma once

#include <cstdint>
#include <string>

namespace dspark {

struct draft_params {
    static constexpr int32_t LENGTH_AUTO = -1;
    static constexpr int32_t LENGTH_MAX  = 7;

    int32_t length     = LENGTH_AUTO;  // tokens to verify each round
    int32_t window     = 4096;         // the draft sees this many of the latest tokens
    int32_t candidates = 1024;         // tokens per position that get a Markov term; 0 for all

    bool is_scheduled = false;         // --draft-length was given, which puts n-gram lookup under the scheduler too

    std::string costs_path;            // where measured step costs are kept between runs
};

// With these defaults the server behaves as stock does.
struct server_params {
    std::string prompt_dir;  // where prompts are kept; nowhere if empty

    int32_t prompt_dir_mib = 2048;
    int32_t max_body_mib   = 0;  // 0 lifts each of these three
    int32_t max_queue      = 0;
    int32_t loop_limit     = 0;

    bool models_fixed = false;  // a router serves its presets alone
};

}  // namespace dspark
