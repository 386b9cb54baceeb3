// The command-line flags of the DSpark draft path.
#pragma once

#include "arg.h"
#include "json.h"

#include <istream>
#include <vector>

std::vector<common_arg> dspark_args(const common_params_dspark & defaults);

// What the flags say about the model that this process serves, beyond how to run it.
struct dspark_model_flags {
    common_json chat_defaults = common_json::object();  // may have a "system" text and a "schema"
    std::string argument;
};

const dspark_model_flags & dspark_given_model_flags();

// Throws if all are blank, so that a server which was asked for a key never starts open.
void dspark_add_api_keys(common_params & params, const std::vector<std::string> & keys);

// The lines that are not comments, from a file in UTF-8 or UTF-16 with any line ends.
std::vector<std::string> dspark_read_api_keys(std::istream & file);
