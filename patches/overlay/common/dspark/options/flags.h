// The command-line flags of the DSpark draft path.
#pragma once

#include "arg.h"
#include "json.h"

#include <istream>
#include <vector>

namespace dspark {

std::vector<common_arg> own_flags(const draft_params & defaults);

// What the flags say about the model that this process serves, beyond how to run it.
struct served_model_flags {
    common_json chat_defaults = common_json::object();  // may have a "system" text and a "schema"
    std::string argument;
};

const served_model_flags & given_model_flags();

// Throws if all are blank, so that a server which was asked for a key never starts open.
void add_api_keys(common_params & params, const std::vector<std::string> & keys);

// The lines that are not comments, from a file in UTF-8 or UTF-16 with any line ends.
std::vector<std::string> read_api_keys(std::istream & file);

}  // namespace dspark
