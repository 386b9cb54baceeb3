#include "sketch.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <vector>

#if defined(DSPARK_SKETCH_AVX2)
#    include <immintrin.h>
#elif defined(DSPARK_SKETCH_NEON)
#    include <arm_neon.h>
#endif

namespace dspark {

// This library is built for any x86 processor, and the caller checks for AVX2.
#if defined(DSPARK_SKETCH_AVX2) && (defined(__GNUC__) || defined(__clang__))
#    define DSPARK_SKETCH_TARGET __attribute__((target("avx2")))
#    define DSPARK_SKETCH_VBMI   __attribute__((target("avx512f,avx512bw,avx512vbmi")))
#else
#    define DSPARK_SKETCH_TARGET
#endif

namespace {

constexpr int BLOCK_TOKENS = head_sketch::BLOCK_TOKENS;
constexpr int N_DIRECTIONS = head_sketch::N_DIRECTIONS;
constexpr int TABLE_BYTES  = head_sketch::TABLE_BYTES;

constexpr int   ZERO_ENTRY     = 63;    // entries lie within this of it, so that two add up in a byte
constexpr int   QUERIES_A_PASS = 4;     // as many as have their sums in registers
constexpr int   BLOCKS_A_PASS  = 2;     // with the tables of a pass, they stay in the L1 cache
constexpr int   PREFETCH_BYTES = 8192;  // about a pass ahead
constexpr float MIDDLE_CODE    = 7.5f;

struct query_units {
    float direction;
    float group;
};

float dot(const float * a, const float * b, int n) {
    float sums[16] = {};
    for (int start = 0; start < n; start += 16) {
#pragma GCC unroll 1
        for (int lane = 0; lane < 16; ++lane) {
            sums[lane] += a[start + lane] * b[start + lane];
        }
    }
    float sum = 0.0f;
    for (float part : sums) {
        sum += part;
    }
    return sum;
}

float peak_of(const float * values, int n) {
    float peak = 1e-20f;
    for (int i = 0; i < n; ++i) {
        peak = std::max(peak, std::fabs(values[i]));
    }
    return peak;
}

uint8_t entry_for(float units) {
    return std::fabs(units) < ZERO_ENTRY + 0.5f ? static_cast<int>(units + (ZERO_ENTRY + 0.5f)) : ZERO_ENTRY;  // or NaN
}

// For N queries, each token's sum of the entries that `n_codes` of its codes pick. Sums wrap around.
template <int N>
DSPARK_SKETCH_TARGET void sum_entries(const uint8_t * codes,
                                      int             n_codes,
                                      const uint8_t * tables,
                                      size_t          query_bytes,
                                      uint16_t        sums[][BLOCK_TOKENS]) {
#if defined(DSPARK_SKETCH_AVX2)
    __m256i both[N], odd[N];
    for (int q = 0; q < N; ++q) {
        both[q] = odd[q] = _mm256_setzero_si256();
    }
    for (int code = 0; code < n_codes; code += 2, codes += BLOCK_TOKENS, tables += 2 * TABLE_BYTES) {
        _mm_prefetch(reinterpret_cast<const char *>(codes) + PREFETCH_BYTES, _MM_HINT_T1);
        const __m256i pairs = _mm256_loadu_si256(reinterpret_cast<const __m256i *>(codes));
        const __m256i low   = _mm256_and_si256(pairs, _mm256_set1_epi8(15));
        const __m256i high  = _mm256_and_si256(_mm256_srli_epi16(pairs, 4), _mm256_set1_epi8(15));
        for (int q = 0; q < N; ++q) {
            const auto *  own     = reinterpret_cast<const __m128i *>(tables + q * query_bytes);
            const __m256i first   = _mm256_broadcastsi128_si256(_mm_loadu_si128(own));
            const __m256i second  = _mm256_broadcastsi128_si256(_mm_loadu_si128(own + 1));
            const __m256i entries = _mm256_add_epi8(_mm256_shuffle_epi8(first, low), _mm256_shuffle_epi8(second, high));

            both[q] = _mm256_add_epi16(both[q], entries);
            odd[q]  = _mm256_add_epi16(odd[q], _mm256_srli_epi16(entries, 8));
        }
    }
    for (int q = 0; q < N; ++q) {
        auto * out = reinterpret_cast<__m256i *>(sums[q]);
        _mm256_storeu_si256(out, _mm256_sub_epi16(both[q], _mm256_slli_epi16(odd[q], 8)));
        _mm256_storeu_si256(out + 1, odd[q]);
    }
#elif defined(DSPARK_SKETCH_NEON)
    uint16x8_t totals[N][4] = {};
    for (int code = 0; code < n_codes; code += 2, codes += BLOCK_TOKENS, tables += 2 * TABLE_BYTES) {
        const uint8x16x2_t pairs = vld2q_u8(codes);
        for (int half = 0; half < 2; ++half) {
            const uint8x16_t low  = vandq_u8(pairs.val[half], vdupq_n_u8(15));
            const uint8x16_t high = vshrq_n_u8(pairs.val[half], 4);
            for (int q = 0; q < N; ++q) {
                const uint8_t *  own = tables + q * query_bytes;
                const uint8x16_t entries =
                    vaddq_u8(vqtbl1q_u8(vld1q_u8(own), low), vqtbl1q_u8(vld1q_u8(own + TABLE_BYTES), high));

                totals[q][2 * half]     = vaddw_u8(totals[q][2 * half], vget_low_u8(entries));
                totals[q][2 * half + 1] = vaddw_high_u8(totals[q][2 * half + 1], entries);
            }
        }
    }
    for (int q = 0; q < N; ++q) {
        for (int part = 0; part < 4; ++part) {
            vst1q_u16(sums[q] + 8 * part, totals[q][part]);
        }
    }
#else
    std::abort();  // other processors run the whole head
#endif
}

#if defined(DSPARK_SKETCH_VBMI)
// The same, four codes at a time: their tables fill one register.
template <int N>
DSPARK_SKETCH_VBMI void sum_entries_vbmi(const uint8_t * codes,
                                         int             n_codes,
                                         const uint8_t * tables,
                                         size_t          query_bytes,
                                         uint16_t        sums[][BLOCK_TOKENS]) {
    const __m512i nibble      = _mm512_set1_epi8(15);
    const __m512i low_tables  = _mm512_maskz_set1_epi8(~0ull << BLOCK_TOKENS, 2 * TABLE_BYTES);
    const __m512i high_tables = _mm512_add_epi8(low_tables, _mm512_set1_epi8(TABLE_BYTES));

    __m512i both[N], odd[N];
    for (int q = 0; q < N; ++q) {
        both[q] = odd[q] = _mm512_setzero_si512();
    }
    for (int code = 0; code < n_codes; code += 4, codes += 2 * BLOCK_TOKENS, tables += 4 * TABLE_BYTES) {
        _mm_prefetch(reinterpret_cast<const char *>(codes) + PREFETCH_BYTES, _MM_HINT_T1);
        const __m512i pairs = _mm512_loadu_si512(codes);
        const __m512i low   = _mm512_or_si512(_mm512_and_si512(pairs, nibble), low_tables);
        const __m512i high  = _mm512_or_si512(_mm512_and_si512(_mm512_srli_epi16(pairs, 4), nibble), high_tables);
        for (int q = 0; q < N; ++q) {
            const __m512i own = _mm512_loadu_si512(tables + q * query_bytes);
            const __m512i entries =
                _mm512_add_epi8(_mm512_permutexvar_epi8(low, own), _mm512_permutexvar_epi8(high, own));

            both[q] = _mm512_add_epi16(both[q], entries);
            odd[q]  = _mm512_add_epi16(odd[q], _mm512_srli_epi16(entries, 8));
        }
    }
    for (int q = 0; q < N; ++q) {
        const __m512i even = _mm512_sub_epi16(both[q], _mm512_slli_epi16(odd[q], 8));
        _mm512_storeu_si512(sums[q], _mm512_add_epi16(_mm512_shuffle_i64x2(even, odd[q], _MM_SHUFFLE(1, 0, 1, 0)),
                                                      _mm512_shuffle_i64x2(even, odd[q], _MM_SHUFFLE(3, 2, 3, 2))));
    }
}
#endif

template <int N> auto summer_for([[maybe_unused]] const head_sketch & sketch) {
#if defined(DSPARK_SKETCH_VBMI)
    if (sketch.has_vbmi && sketch.n_codes() % 4 == 0) {
        return sum_entries_vbmi<N>;
    }
#endif
    return sum_entries<N>;
}

template <int N>
DSPARK_SKETCH_TARGET void estimate_block(const head_sketch & sketch,
                                         const uint8_t *     block,
                                         const uint8_t *     queries,
                                         float *             scores,
                                         size_t              stride) {
    const int       n_groups    = sketch.n_codes() - N_DIRECTIONS;
    const size_t    query_bytes = sketch.query_bytes();
    const uint8_t * codes       = block + BLOCK_TOKENS * sizeof(float);

    float scales[BLOCK_TOKENS];
    memcpy(scales, block, sizeof(scales));
    uint16_t directions[N][BLOCK_TOKENS], groups[N][BLOCK_TOKENS];

    const auto sum = summer_for<N>(sketch);
    sum(codes, N_DIRECTIONS, queries, query_bytes, directions);
    sum(codes + N_DIRECTIONS / 2 * BLOCK_TOKENS, n_groups, queries + N_DIRECTIONS * TABLE_BYTES, query_bytes, groups);

    for (int q = 0; q < N; ++q) {
        query_units units;
        memcpy(&units, queries + q * query_bytes + sketch.n_codes() * TABLE_BYTES, sizeof(units));
        for (int token = 0; token < BLOCK_TOKENS; ++token) {
            scores[q * stride + token] =
                units.direction * static_cast<int16_t>(directions[q][token] - N_DIRECTIONS * ZERO_ENTRY) +
                units.group * scales[token] * static_cast<int16_t>(groups[q][token] - n_groups * ZERO_ENTRY);
        }
    }
}

}  // namespace

void head_sketch::make_query(const float * hidden, uint8_t * query) const {
    std::vector<float> rest(width);
    for (int column = 0; column < width; ++column) {
        rest[column] = hidden[column] * basis[column];
    }
    float along[N_DIRECTIONS];
    for (int d = 0; d < N_DIRECTIONS; ++d) {
        const float * direction = basis + (d + 1) * width;
        along[d]                = dot(direction, rest.data(), width);
        const float share       = along[d] / dot(direction, direction, width);
        for (int column = 0; column < width; ++column) {
            rest[column] -= share * direction[column];
        }
    }

    const query_units units = { MIDDLE_CODE * peak_of(along, N_DIRECTIONS) / ZERO_ENTRY,
                                peak_of(rest.data(), width) / ZERO_ENTRY };
    for (int d = 0; d < N_DIRECTIONS; ++d, query += TABLE_BYTES) {
        for (int code = 0; code < TABLE_BYTES; ++code) {
            query[code] = entry_for((code - MIDDLE_CODE) * along[d] / units.direction);
        }
    }
    const int n_groups = width / GROUP;
    for (int group = 0; group < n_groups; ++group, query += TABLE_BYTES) {
        for (int member = 0; member < GROUP; ++member) {
            query[member]         = entry_for(rest[member * n_groups + group] / units.group);
            query[member + GROUP] = 2 * ZERO_ENTRY - query[member];
        }
    }
    memcpy(query, &units, sizeof(units));
}

void head_sketch::estimate(const uint8_t * queries,
                           int             n_queries,
                           int             first_block,
                           int             end_block,
                           float *         scores,
                           size_t          stride) const {
    static constexpr decltype(&estimate_block<1>) passes[QUERIES_A_PASS] = { estimate_block<1>, estimate_block<2>,
                                                                             estimate_block<3>, estimate_block<4> };
    for (int first = first_block; first < end_block; first += BLOCKS_A_PASS) {
        for (int q = 0; q < n_queries; q += QUERIES_A_PASS) {
            for (int block = first; block < std::min(first + BLOCKS_A_PASS, end_block); ++block) {
                passes[std::min(QUERIES_A_PASS, n_queries - q) - 1](*this, blocks + block * block_bytes(),
                                                                    queries + q * query_bytes(),
                                                                    scores + q * stride + block * BLOCK_TOKENS, stride);
            }
        }
    }
}

}  // namespace dspark
