// The noise that draft and target share, so that they tend to sample the same token.
//
// Sampling takes the token with the highest weight / E, where each E is exponentially distributed: the Gumbel-max trick
// without its logarithm. E depends only on (seed, position, token). The target's choice is therefore an exact sample of
// its own distribution, and the same one whatever was drafted.
#pragma once

#include <cmath>
#include <cstdint>

namespace dspark {

class shared_noise {
  public:
    // `attempt` counts the draws at one position: a grammar may reject the first.
    shared_noise(uint32_t seed, int64_t position, int attempt = 0) : key(mix(mix(mix(seed) + position) + attempt)) {}

    // In (0, 1), and never above exponential(token), so it can rule tokens out cheaply.
    double uniform(int32_t token) const { return ((mix(key + STEP * token) >> 12) + 0.5) * 0x1p-52; }

    double exponential(int32_t token) const { return -std::log1p(-uniform(token)); }

    const uint64_t key;  // all that a GPU needs, see ggml/src/dspark-gpu/noise.inc

  private:
    static constexpr uint64_t STEP = 0x9e3779b97f4a7c15;

    // SplitMix64
    static uint64_t mix(uint64_t x) {
        x += STEP;
        x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
        x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
        return x ^ (x >> 31);
    }
};

}  // namespace dspark
