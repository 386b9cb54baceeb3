// The command-line flags of the DSpark draft path.
#pragma once

#include "arg.h"
#include "json.h"

#include <vector>

namespace dspark {

std::vector<common_arg> own_flags(const draft_params & defaults);

// What the flags say about the model that this process serves, beyond how to run it.
struct served_model_flags {
    common_json chat_defaults = common_json::object();  // may have a "system" text and a "schema"
    std::string argument;
};

const served_model_flags & given_model_flags();

// Without their surrounding space. Throws if all are blank.
std::vector<std::string> usable_api_keys(const std::vector<std::string> & keys);

// The lines that are not comments, from a file in UTF-8 or UTF-16 with any line ends.
std::vector<std::string> read_api_keys(const std::string & path);

}  // namespace dspark
