// Weights times COUNT tokens, with each weight read once. An output's order of summation is the same for every COUNT.
#include "product.inc"

CONSTANT uint TEAM      = 32;  // threads that share rows. They meet in shared memory, so any subgroup size will do
CONSTANT uint TEAM_ROWS = 4;
CONSTANT uint STRIDE    = TEAM + 1;  // spreads a column over the memory banks

WORKGROUP(TEAM * MATVEC_ROWS / TEAM_ROWS, float, MATVEC_ROWS * COUNT * STRIDE)

INPUT(3, float, residuals)

ARGUMENT(6, has_residual)

FUNCTION void run() {
    const uint group_row   = group_y * MATVEC_ROWS;
    const uint team_row    = thread / TEAM * TEAM_ROWS;
    const uint first_token = group_x * COUNT;

    float sums[COUNT][TEAM_ROWS];
    UNROLL for (uint token = 0; token < COUNT; ++token) {
        UNROLL for (uint row = 0; row < TEAM_ROWS; ++row) {
            sums[token][row] = 0.0f;
        }
    }
    for (uint index = thread % TEAM; index < n_lanes; index += TEAM) {
        lane rows[TEAM_ROWS];
        UNROLL for (uint row = 0; row < TEAM_ROWS; ++row) {
            rows[row] = row_lane(group_row + team_row + row, index);
        }
        UNROLL for (uint token = 0; token < COUNT; ++token) {
            const lane value = token_lane(first_token + token, index);
            UNROLL for (uint row = 0; row < TEAM_ROWS; ++row) {
                sums[token][row] = add_product(sums[token][row], rows[row], value);
            }
        }
    }
    UNROLL for (uint token = 0; token < COUNT; ++token) {
        UNROLL for (uint row = 0; row < TEAM_ROWS; ++row) {
            tile[(token * MATVEC_ROWS + team_row + row) * STRIDE + thread % TEAM] = sums[token][row];
        }
    }
    barrier();

    const uint row   = group_row + thread % MATVEC_ROWS;
    const uint token = first_token + thread / MATVEC_ROWS;
    if (thread < COUNT * MATVEC_ROWS && row < n_rows && token < n_tokens) {
        PRECISE float total = 0.0f;
        UNROLL for (uint member = 0; member < TEAM; ++member) {
            total += tile[thread * STRIDE + member];
        }
        if (has_residual != 0) {
            total += residuals[output_index(row, token)];
        }
        outputs[output_index(row, token)] = total;
    }
}
