// Settings of the DSpark draft path. Included by common.h.
#pragma once

#include <cstdint>
#include <string>

struct common_params_dspark {
    static constexpr int32_t LENGTH_AUTO = -1;
    static constexpr int32_t LENGTH_MAX  = 7;

    int32_t length      = LENGTH_AUTO;  // tokens to verify each round
    int32_t request_max = INT32_MAX;    // one request's cap on the length; 0 turns its draft off
    int32_t window      = 2048;         // the draft sees this many of the latest tokens
    int32_t candidates  = 1024;         // tokens per position that get a Markov term; 0 for all

    std::string costs_path;             // where measured step costs are kept between runs
};
