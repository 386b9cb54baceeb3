// A sketch of an output head: half a bit per weight, enough to tell which tokens are worth scoring exactly.
//
// A token's estimate is a sum of 4-bit codes, each looked up in a table made from the hidden state. One instruction
// looks up 32 tokens, and nothing is multiplied. convert/sketch.py makes the sketch, and docs/formats.md has its layout.
#pragma once

#include <cstddef>
#include <cstdint>

namespace dspark {

struct head_sketch {
    static constexpr int BLOCK_TOKENS = 32;
    static constexpr int N_DIRECTIONS = 32;
    static constexpr int GROUP        = 8;   // columns that share a code
    static constexpr int TABLE_BYTES  = 16;  // an entry for each value of a code

    int             width;
    const float *   basis;             // the columns' scales, and then the directions
    const uint8_t * blocks;
    bool            has_vbmi = false;  // the processor has AVX-512 VBMI, which gives the same scores sooner

    int n_codes() const { return N_DIRECTIONS + width / GROUP; }

    size_t block_bytes() const { return BLOCK_TOKENS * (sizeof(float) + n_codes() / 2); }

    // A query is what a hidden state becomes: its tables, their two units, and padding to a cache line.
    size_t query_bytes() const { return (n_codes() / 4 + 1) * 4 * TABLE_BYTES; }

    void make_query(const float * hidden, uint8_t * query) const;

    // Fills these blocks' part of scores[n_queries][stride]. On x86 it needs AVX2.
    void estimate(const uint8_t * queries, int n_queries, int first_block, int end_block, float * scores, size_t stride)
        const;
};

#if defined(__x86_64__) || defined(_M_X64)
#    define DSPARK_SKETCH_AVX2
#elif defined(__aarch64__)
#    define DSPARK_SKETCH_NEON
#endif

}  // namespace dspark
