// Cuts a product into panels of rows and tiles of tokens, for the kernel of its type.
#include "kernels.h"

#if DSPARK_SIMD

#    include "product/kernel.h"

namespace dspark {

namespace {

using namespace lanes;

constexpr size_t PREFETCH_BYTES = 4096;  // beyond the next panel

// A chunk of tokens stays in the L2 cache while all rows pass. From MANY_TOKENS on, each slice of a band of rows is
// unpacked into the L1 cache, once for the whole chunk.
constexpr int CHUNK_TOKENS = 128;
constexpr int MANY_TOKENS  = 64;
constexpr int SLICE_VALUES = 512;

struct range {
    int64_t begin, end;
};

int tile_size(const product & p, int64_t first_token) {
    return static_cast<int>(std::min<int64_t>(TILE_TOKENS, p.n_tokens - first_token));
}

template <typename Kernel> typename Kernel::input * tile_inputs(const product & p, int64_t first_token) {
    return reinterpret_cast<typename Kernel::input *>(p.inputs) + first_token * (p.width / Kernel::INPUT_VALUES);
}

// Where the panel at `row` starts to prefetch.
const char * ahead_of(const product & p, int64_t row, int64_t row_end, const char * next) {
    const int64_t beyond = row + PANEL_ROWS - row_end;
    if (!next || beyond < 0) {
        return p.weights + (row + PANEL_ROWS) * p.row_bytes + PREFETCH_BYTES;
    }
    for (size_t at = 0; beyond == 0 && at < PREFETCH_BYTES; at += 64) {
        prefetch(next + at);
    }
    return next + beyond * p.row_bytes + PREFETCH_BYTES;
}

template <typename Kernel> void stream(const product & p, range rows, range tokens, const char * next) {
    static constexpr decltype(&Kernel::template stream_panel<1>) by_size[TILE_TOKENS] = {
        Kernel::template stream_panel<1>, Kernel::template stream_panel<2>, Kernel::template stream_panel<3>,
        Kernel::template stream_panel<4>, Kernel::template stream_panel<5>, Kernel::template stream_panel<6>,
        Kernel::template stream_panel<7>, Kernel::template stream_panel<8>,
    };
    // with several tiles, a band of rows stays in the L2 cache while they all pass
    for (int64_t band = rows.begin; band < rows.end; band += BAND_ROWS) {
        const int64_t band_end = std::min(band + BAND_ROWS, rows.end);
        for (int64_t token = tokens.begin; token < tokens.end; token += TILE_TOKENS) {
            const int n_tokens = tile_size(p, token);
            for (int64_t row = band; row < band_end;) {
                // rows that do not fill a panel take one each
                const int    n_rows = band_end - row >= LANES ? LANES : 1;
                const char * first  = p.weights + row * p.row_bytes;
                const char * ahead  = token == tokens.begin ? ahead_of(p, row, rows.end, next) : first;

                floats totals[TILE_TOKENS];
                by_size[n_tokens - 1]({ first, n_rows > 1 ? p.row_bytes : 0 }, p.width / Kernel::BLOCK_VALUES,
                                      tile_inputs<Kernel>(p, token), ahead, totals);
                for (int i = 0; i < n_tokens; ++i) {
                    store_first(p.outputs + (token + i) * p.n_rows + row, totals[i], n_rows);
                }
                row += n_rows;
            }
        }
    }
}

// A band of rows times some whole tiles, no more than a chunk.
template <typename Kernel> void multiply_band(const product & p, int64_t row, int64_t first_token, int n_tiles) {
    constexpr int PANELS = BAND_ROWS / LANES;

    typename Kernel::group slices[PANELS][SLICE_VALUES / Kernel::GROUP_VALUES];
    floats                 totals[CHUNK_TOKENS / TILE_TOKENS][PANELS][TILE_TOKENS];

    const char * band  = p.weights + row * p.row_bytes;
    const char * ahead = band + BAND_ROWS * p.row_bytes;
    for (int64_t column = 0; column < p.width; column += SLICE_VALUES) {
        const int n_values = static_cast<int>(std::min<int64_t>(SLICE_VALUES, p.width - column));
        const int n_blocks = n_values / Kernel::BLOCK_VALUES;
        for (int i = 0; i < opaque(PANELS); ++i) {
            const panel rows = { band + i * LANES * p.row_bytes, p.row_bytes };
            Kernel::unpack_slice(rows.after(column / Kernel::BLOCK_VALUES * Kernel::BLOCK_BYTES), n_blocks, slices[i]);
        }
        const int share = LANES * n_blocks * Kernel::BLOCK_BYTES / n_tiles;  // of the next band, for each add_slice()
        for (int tile = 0; tile < n_tiles; ++tile) {
            const int64_t token = first_token + tile * TILE_TOKENS;
            for (int i = 0; i < opaque(PANELS); ++i, ahead += share) {
                for (int line = 0; line < share; line += 64) {
                    prefetch(ahead + line);
                }
                floats * sums = totals[tile][i];
                if (column == 0) {
                    std::fill_n(sums, TILE_TOKENS, splat(0.0f));
                }
                Kernel::add_slice(slices[i], n_values / Kernel::GROUP_VALUES,
                                  tile_inputs<Kernel>(p, token) + column / RUN * TILE_TOKENS, sums);
                if (column + n_values == p.width) {
                    for (int t = 0; t < TILE_TOKENS; ++t) {
                        store(p.outputs + (token + t) * p.n_rows + row + i * LANES, sums[t]);
                    }
                }
            }
        }
    }
}

template <typename Kernel> void multiply(const product & p, range rows, const char * next) {
    for (int64_t token = 0; token < p.n_tokens; token += CHUNK_TOKENS) {
        const range chunk = { token, std::min(token + CHUNK_TOKENS, p.n_tokens) };

        int64_t row = rows.begin;
        if constexpr (Kernel::UNPACKS) {
            const int n_tiles = static_cast<int>(chunk.end - token) / TILE_TOKENS;
            for (; n_tiles * TILE_TOKENS >= MANY_TOKENS && row + BAND_ROWS <= rows.end; row += BAND_ROWS) {
                multiply_band<Kernel>(p, row, token, n_tiles);
                stream<Kernel>(p, { row, row + BAND_ROWS }, { token + n_tiles * TILE_TOKENS, chunk.end }, nullptr);
            }
        }
        stream<Kernel>(p, { row, rows.end }, chunk, next);
    }
}

}  // namespace

const char * kernel_variant() {
    return simd::VARIANT;
}

size_t product_input_bytes(weight_type, int64_t width, int64_t n_tokens) {
    return sizeof(run_input) * (width / RUN) * n_tokens;
}

void quantize_inputs(const product & p, int64_t token, const float * values, int64_t begin, int64_t end) {
    const int in_tile = token % TILE_TOKENS;
    with_kernel(input_form(p.type), [&](auto kernel) {
        kernel.round(values, begin, end, p.width, tile_inputs<decltype(kernel)>(p, token - in_tile), in_tile,
                     tile_size(p, token - in_tile));
    });
}

void multiply_rows(const product & p, int64_t row_begin, int64_t row_end, const char * next) {
    with_kernel(p.type, [&](auto kernel) { multiply<decltype(kernel)>(p, { row_begin, row_end }, next); });
}

}  // namespace dspark

#endif
