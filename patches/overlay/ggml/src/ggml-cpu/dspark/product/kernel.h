// Which kernel each type of weights gets.
#pragma once

#include "rows-in-lanes.h"
#include "types.h"

#ifdef DSPARK_RUNS_IN_LANES
#    include "runs-in-lanes.h"
#endif

namespace dspark::lanes {

#ifdef DSPARK_RUNS_IN_LANES
using w4_kernel = runs_in_lanes<dspark_block_w4, 4>;
using w6_kernel = runs_in_lanes<dspark_block_w6, 6>;
#else
using w4_kernel = rows_in_lanes<grouped<4>>;
using w6_kernel = rows_in_lanes<grouped<6>>;
#endif

template <typename Visit> void with_kernel(weight_type type, Visit visit) {
    switch (type) {
            // clang-format off
        case weight_type::w4:     return visit(w4_kernel{});
        case weight_type::w6:     return visit(w6_kernel{});
        case weight_type::q4_0:   return visit(rows_in_lanes<single_run<4>>{});
        case weight_type::q5_0:   return visit(rows_in_lanes<single_run<5>>{});
        case weight_type::q8_0:   return visit(rows_in_lanes<single_run<8>>{});
        case weight_type::q4_k:   return visit(rows_in_lanes<k_with_offsets<4>>{});
        case weight_type::q5_k:   return visit(rows_in_lanes<k_with_offsets<5>>{});
        case weight_type::q6_k:   return visit(rows_in_lanes<q6_k>{});
        case weight_type::iq4_xs: return visit(rows_in_lanes<iq4_xs>{});
        case weight_type::iq4_nl: return visit(rows_in_lanes<iq4_nl>{});
        case weight_type::q4_1:   return visit(rows_in_lanes<single_run<4, true>>{});
        case weight_type::q5_1:   return visit(rows_in_lanes<single_run<5, true>>{});
            // clang-format on
    }
}

}  // namespace dspark::lanes
