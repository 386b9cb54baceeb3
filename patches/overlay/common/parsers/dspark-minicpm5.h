// Reads MiniCPM5's tool calls leniently. The grammar that guides the model stays strict, but it does not cover a
// prefilled reply, and past calls show the model Python literals.
#pragma once

#include "parsers.h"

common_peg_arena dspark_minicpm5_parser(const autoparser::generation_params & inputs);
