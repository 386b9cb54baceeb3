// Reads MiniCPM5's tool calls leniently. The grammar that guides the model stays strict, but it does not cover a
// prefilled reply, and past calls show the model Python literals.
#pragma once

#include "parsers.h"

common_peg_arena dspark_minicpm5_parser(const autoparser::generation_params & inputs);

// These two hold the model to a schema that allows no other properties, as a strict tool's does. They are for the grammar.

// The parameters of a call, given a rule for each.
common_peg_parser dspark_minicpm5_arguments(common_chat_peg_builder &              p,
                                            size_t                                 tool_index,
                                            const json &                           function,
                                            const std::vector<common_peg_parser> & rules);

// A value that may be text, up to its closing tag.
common_peg_parser dspark_minicpm5_text(common_chat_peg_builder &  p,
                                       const json &               function,
                                       const common_chat_schema & parameter,
                                       const common_peg_parser &  any_text);
