// shapes.inc for C++.
#pragma once

#include <cstdint>

#define CONSTANT static constexpr

namespace dspark_gpu {

using uint = uint32_t;

#include "shapes.inc"

}  // namespace dspark_gpu

#undef CONSTANT
