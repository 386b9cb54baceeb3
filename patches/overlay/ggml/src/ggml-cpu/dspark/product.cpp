// Cuts a matrix product into panels of rows and tiles of tokens, for the kernel of its type.
#include "kernels.h"

#if DSPARK_SIMD

#    include "product-grouped.h"
#    include "product-stock.h"

namespace dspark {

namespace {

constexpr size_t PREFETCH_BYTES = 4096;

template <typename Visit> auto with_kernel(weight_type type, Visit visit) {
    switch (type) {
        case weight_type::w4:
            return visit(grouped::kernel<dspark_block_w4>{});
        case weight_type::w6:
            return visit(grouped::kernel<dspark_block_w6>{});
        case weight_type::q4_0:
            return visit(stock::kernel<4>{});
        case weight_type::q5_0:
            return visit(stock::kernel<5>{});
        default:
            return visit(stock::kernel<8>{});
    }
}

template <typename Kernel> void multiply(const product & p, int64_t row_begin, int64_t row_end) {
    static constexpr decltype(&Kernel::template panel<1>) panels[TILE_TOKENS] = {
        Kernel::template panel<1>, Kernel::template panel<2>, Kernel::template panel<3>, Kernel::template panel<4>,
        Kernel::template panel<5>, Kernel::template panel<6>, Kernel::template panel<7>, Kernel::template panel<8>,
    };
    // with many tiles, a band of rows stays in the L2 cache while they all pass
    const int64_t band = p.n_tokens > TILE_TOKENS ? 4 * PANEL_ROWS : row_end - row_begin;

    for (int64_t band_begin = row_begin; band_begin < row_end; band_begin += band) {
        const int64_t band_end = std::min(band_begin + band, row_end);
        for (int64_t token = 0; token < p.n_tokens; token += TILE_TOKENS) {
            const input_tile<typename Kernel::input> tile(p, token, Kernel::BLOCK_VALUES);
            for (int64_t row = band_begin; row < band_end; row += PANEL_ROWS) {
                const char * first = p.weights + row * p.row_bytes;
                const char * ahead = first + (token > 0 ? 0 : std::max(PREFETCH_BYTES, PANEL_ROWS * p.row_bytes));
                panels[tile.n_tokens - 1](p, first, std::min<int64_t>(PANEL_ROWS, band_end - row), tile.at(0),
                                          p.outputs + token * p.n_rows + row, ahead);
            }
        }
    }
}

}  // namespace

const char * kernel_variant() {
    return simd::VARIANT;
}

size_t product_input_bytes(weight_type type, int64_t width, int64_t n_tokens) {
    return with_kernel(type, [&](auto kernel) -> size_t {
        return sizeof(typename decltype(kernel)::input) * (width / kernel.BLOCK_VALUES) * n_tokens;
    });
}

void quantize_inputs(const product & p, int64_t token, const float * values, int64_t begin, int64_t end) {
    with_kernel(p.type, [&](auto kernel) {
        const input_tile<typename decltype(kernel)::input> tile(p, token - token % TILE_TOKENS, kernel.BLOCK_VALUES);
        for (int64_t at = begin; at < end; at += kernel.BLOCK_VALUES) {
            kernel.quantize(values + at, tile, at / kernel.BLOCK_VALUES, token % TILE_TOKENS);
        }
    });
}

void multiply_rows(const product & p, int64_t row_begin, int64_t row_end) {
    with_kernel(p.type, [&](auto kernel) { multiply<decltype(kernel)>(p, row_begin, row_end); });
}

}  // namespace dspark

#endif
