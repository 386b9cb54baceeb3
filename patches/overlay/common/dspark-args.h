// The command-line flags of the DSpark draft path.
#pragma once

#include "arg.h"

#include <vector>

std::vector<common_arg> dspark_args(const common_params_dspark & defaults);
