// Passes over a vocabulary's scores, in loops that compilers turn into vectors. NaN is never among the leaders.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <vector>

namespace dspark {

// These libraries are built for any x86 processor. AVX2 brings no fused multiply-add, so both copies give the same bits.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#    define DSPARK_ALSO_AVX2 __attribute__((target_clones("avx2", "default")))
#else
#    define DSPARK_ALSO_AVX2
#endif

// The rows of leading tokens lie far apart, so the processor cannot foresee them.
inline void prefetch_row(const char * row, size_t n_bytes) {
#if defined(__GNUC__) || defined(__clang__)
    for (size_t line = 0; line < n_bytes + 63; line += 64) {
        __builtin_prefetch(row + line);
    }
#endif
}

DSPARK_ALSO_AVX2 inline float highest_score(const float * scores, int n) {
    constexpr int LANES = 64;

    float tops[LANES];
    std::fill(tops, tops + LANES, -INFINITY);
    int start = 0;
    for (; start + LANES <= n; start += LANES) {
#pragma GCC unroll 1  // unrolled first, it stays scalar
        for (int lane = 0; lane < LANES; ++lane) {
            const float score = scores[start + lane], top = tops[lane];
            tops[lane] = score > top ? score : top;
        }
    }
    for (; start < n; ++start) {
        tops[0] = std::max(tops[0], scores[start]);
    }
    return *std::max_element(tops, tops + LANES);
}

// Calls visit(token), in order, for each score of at least `floor`.
template <typename Visit> DSPARK_ALSO_AVX2 void each_leader(const float * scores, int n, float floor, Visit visit) {
    constexpr int RUN = 256;

    for (int start = 0; start < n; start += RUN) {
        const int count      = std::min(RUN, n - start);
        char      leads[RUN] = {};
        for (int i = 0; i < count; ++i) {
            leads[i] = scores[start + i] >= floor;
        }
        const char * end = leads + count;
        for (const char * at = leads; (at = static_cast<const char *>(memchr(at, 1, end - at))); ++at) {
            visit(start + static_cast<int>(at - leads));
        }
    }
}

// A floor that about `n_wanted` scores reach, judged from a sample of them.
inline float floor_for(const float * scores, int n, int n_wanted) {
    if (n_wanted <= 0 || n_wanted >= n / 2) {
        return -INFINITY;
    }
    const int          stride = std::max(1, n_wanted / 32) | 1;
    std::vector<float> sample;
    sample.reserve(n / stride + 1);
    for (int token = 0; token < n; token += stride) {
        sample.push_back(std::isnan(scores[token]) ? -INFINITY : scores[token]);
    }
    const auto nth = sample.begin() + n_wanted / stride;
    std::partial_sort(sample.begin(), nth + 1, sample.end(), std::greater<>());
    return *nth;
}

// The sum of e^(score - top) over the scores below `floor`, to about 1e-6 of itself. No score may be above `top`.
DSPARK_ALSO_AVX2 inline double mass_below(const float * scores, int n, float floor, float top) {
    constexpr int   LANES     = 256;
    constexpr float ROUNDER   = 12582912.0f + 127.0f;  // adding it leaves a float's biased exponent in the low bits
    constexpr float FAR_BELOW = -80.0f;                // in powers of two; no result may be denormal, which is slow

    const auto bits_of = [](float value) {
        uint32_t bits;
        memcpy(&bits, &value, sizeof(bits));
        return bits;
    };
    float sums[LANES] = {};
    for (int start = 0; start < n; start += LANES) {
        for (int i = 0, count = std::min(LANES, n - start); i < count; ++i) {
            const float    power   = (scores[start + i] - top) * 1.44269504f;
            const uint32_t counts  = -static_cast<uint32_t>((scores[start + i] < floor) & (power > FAR_BELOW));
            const float    shifted = power + ROUNDER;

            // masks in place of branches: what does not count becomes 0 times 1
            const uint32_t whole_bits = bits_of(shifted) << 23 & counts;
            const uint32_t rest_bits  = bits_of(power - (shifted - ROUNDER)) & counts;
            float          whole, rest;
            memcpy(&whole, &whole_bits, sizeof(whole));
            memcpy(&rest, &rest_bits, sizeof(rest));

            const float series = 0.05550327f + rest * (0.00967554f + rest * 0.00134004f);
            sums[i] += whole * (1.0f + rest * (0.69314719f + rest * (0.24022120f + rest * series)));
        }
    }
    double mass = 0.0;
    for (float sum : sums) {
        mass += sum;
    }
    return mass;
}

}  // namespace dspark
