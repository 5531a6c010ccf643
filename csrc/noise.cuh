// The counter-based generator of kernels/noise.py, bit for bit.
#pragma once

#include <cmath>

#include "launch.cuh"

PORTABLE uint32_t scramble(uint32_t x) {
  x *= 0x7feb352du;
  x ^= x >> 15;
  return x * 0x846ca68bu;
}

PORTABLE uint32_t mix(uint32_t x) {
  x = scramble(x ^ (x >> 16));
  return x ^ (x >> 16);
}

// Takes the low 32 bits of `value`.
PORTABLE uint32_t absorb(uint32_t hash, int64_t value) {
  return mix((hash ^ uint32_t(value)) + 0x9e3779b9u);
}

struct Noise {
  const int64_t* state;  // (seed, step). Kernels read it, so a replayed graph draws afresh.
  int64_t site, first_sample, first_channel;
};

// The random bits of one sample, at `Width` adjacent features of any channel.
template <int Width>
struct Generator {
  uint32_t sample_key, first_channel, columns[Width];

  PORTABLE Generator(const Noise& noise, int64_t sample, int64_t feature) {
    const int64_t seed = noise.state[0], step = noise.state[1];
    const uint32_t key = absorb(absorb(absorb(0, seed), step), noise.site);
    sample_key = absorb(key, noise.first_sample + sample);
    first_channel = uint32_t(noise.first_channel);
    UNROLL for (int i = 0; i < Width; ++i) columns[i] = absorb(absorb(~key, seed), feature + i);
  }

  PORTABLE uint32_t bits(int64_t channel, int i) const {
    return scramble(absorb(sample_key, first_channel + channel) ^ columns[i]);
  }
};

// Strictly inside (0, 1), and exact in fp32.
PORTABLE float uniform(uint32_t bits) { return (float(bits >> 9) + 0.5f) * 0x1p-23f; }

PORTABLE float gumbel(uint32_t bits) {
  // The card's fast logarithm has a small absolute error, which suits the outer one only: winners
  // have a uniform near 1, where the inner one needs a small relative error.
  const float exponential = -logf(uniform(bits));
#ifdef __CUDA_ARCH__
  return -__logf(exponential);
#else
  return -logf(exponential);
#endif
}
