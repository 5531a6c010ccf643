// The gradients of pooling. Each kernel writes every element of its outputs exactly once.
#pragma once

#include <cmath>

#include "layout.cuh"

// Sets output[sample, channel, feature] to `element(channel, i, input's element)`, where
// `element = rule.writer<Width>(share, at)` and `at` is the share's place in [batch, features].
template <class Rule, class T, int Width>
struct Fill {
  using Shared = NothingShared;
  static constexpr int kChannelsPerBlock = 64;

  Layout<Width> layout;
  Rule rule;
  const T* input;  // May be null, and then reads as zero.
  T* output;

  Fill(const Call& call, Rule rule, const T* input, T* output)
      : layout(call.batch, call.channels, call.features, ceil_div(call.channels, kChannelsPerBlock)),
        rule(rule), input(input), output(output) {}

  int64_t blocks() const { return layout.blocks(); }

  PORTABLE void operator()(unsigned block, Shared&) const {
    each_thread([&](int thread) {
      const Share share = layout.share(block, thread);
      if (share.feature >= layout.features || share.begin >= share.end) return;
      const auto element =
          rule.template writer<Width>(share, share.sample * layout.features + share.feature);
      for (int64_t channel = share.begin; channel < share.end; channel += share.step) {
        Pack<T, Width> pack = input ? layout.load(input, share, channel) : Pack<T, Width>{};
        UNROLL for (int i = 0; i < Width; ++i) pack.items[i] = element(channel, i, pack.items[i]);
        layout.store(output, share, channel, pack);
      }
    });
  }
};

// Copies `Width` elements into registers. They need not be aligned.
template <int Width, class T>
PORTABLE Pack<T, Width> hold(const T* from) {
  Pack<T, Width> pack;
  UNROLL for (int i = 0; i < Width; ++i) pack.items[i] = from[i];
  return pack;
}

template <class T>
struct SampleGradient {
  const T* d_core;
  const int* picks;

  template <int Width>
  PORTABLE auto writer(const Share&, int64_t at) const {
    return [d = hold<Width>(d_core + at), pick = hold<Width>(picks + at)](int64_t channel, int i, T) {
      return pick.items[i] == channel ? d.items[i] : T(0.0f);
    };
  }
};

template <class T>
struct ExpectGradient {
  const T* d_core;
  const float *core, *score;

  template <int Width>
  PORTABLE auto writer(const Share&, int64_t at) const {
    return [d = hold<Width>(d_core + at), mean = hold<Width>(core + at),
            log_mass = hold<Width>(score + at)](int64_t, int i, float theta) {
      const float probability = expf(theta - log_mass.items[i]);
      return T(float(d.items[i]) * probability * (theta - mean.items[i] + 1));
    };
  }
};
