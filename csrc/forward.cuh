// Both kinds of pooling, as one reduction over channels whose order depends on the sizes alone.
#pragma once

#include <cfloat>

#include "layout.cuh"
#include "noise.cuh"

// The best channel so far of the Gumbel-max draw.
struct Draw {
  float score, value;
  int channel;

  PORTABLE static Draw empty() { return {-INFINITY, 0, INT_MAX}; }

  // NaN beats everything, so that it reaches the loss. Ties go to the lowest channel.
  PORTABLE void merge(const Draw& other) {
    const bool tie_won = other.score == score && other.channel < channel;
    if (other.score > score || tie_won || other.score != other.score) *this = other;
  }
};

// An online softmax: `mass` sums exp(theta - peak), and `moment` sums that times theta.
struct Softmax {
  float peak, mass, moment;

  // The peak is finite so that two empty ones merge without NaN.
  PORTABLE static Softmax empty() { return {-FLT_MAX, 0, 0}; }

  PORTABLE void merge(const Softmax& other) {
    const bool rises = other.peak > peak;
    const Softmax high = rises ? other : *this, low = rises ? *this : other;
    const float weight = expf(low.peak - high.peak);
    *this = {high.peak, high.mass + weight * low.mass, high.moment + weight * low.moment};
  }
};

static_assert(sizeof(Draw) == 12 && sizeof(Softmax) == 12, "kernels/pool.py sizes the scratch");

// A source's `reader` gives one thread a function from (element, channel, i) to a partial result.

struct Sampling {
  using Partial = Draw;
  Noise noise;

  template <int Width>
  PORTABLE auto reader(const Share& share) const {
    const Generator<Width> generator(noise, share.sample, share.feature);
    return [generator](float theta, int64_t channel, int i) {
      return Draw{theta + gumbel(generator.bits(channel, i)), theta, int(channel)};
    };
  }
};

struct Expecting {
  using Partial = Softmax;

  template <int Width>
  PORTABLE auto reader(const Share&) const {
    return [](float theta, int64_t, int) { return Softmax{theta, 1, theta}; };
  }
};

template <class P>
struct Merging {
  using Partial = P;

  template <int Width>
  PORTABLE auto reader(const Share&) const {
    return [](Partial partial, int64_t, int) { return partial; };
  }
};

// The [batch, features] results. Only sampling has picks.
template <class T>
struct Pooled {
  T* core;
  float* score;
  int* picks;

  PORTABLE void write(int64_t at, const Draw& draw) const {
    core[at] = T(draw.value);
    score[at] = draw.score;
    picks[at] = draw.channel;
  }

  PORTABLE void write(int64_t at, const Softmax& softmax) const {
    core[at] = T(softmax.moment / softmax.mass);
    score[at] = softmax.peak + logf(softmax.mass);
  }
};

// Reduces each split of `input` into `scratch` [batch, splits, features], or a lone split into `out`.
template <class Source, class Input, class T, int Width>
struct Reduce {
  using Partial = typename Source::Partial;
  using Shared = Partial[kThreads * Width];  // [rows, tile]
  static constexpr int kLoadsInFlight = 4;

  Layout<Width> layout;
  Source source;
  const Input* input;
  Partial* scratch;
  Pooled<T> out;

  int64_t blocks() const { return layout.blocks(); }

  PORTABLE void operator()(unsigned block, Shared& shared) const {
    each_thread([&](int thread) {
      const Share share = layout.share(block, thread);
      Partial partials[Width];
      UNROLL for (int i = 0; i < Width; ++i) partials[i] = Partial::empty();
      if (share.feature < layout.features) accumulate(share, partials);
      UNROLL for (int i = 0; i < Width; ++i) shared[thread * Width + i] = partials[i];
    });
    for (int half = kThreads * Width / 2; half >= layout.tile(); half /= 2) {
      each_thread([&](int thread) {
        for (int i = thread; i < half; i += kThreads) shared[i].merge(shared[half + i]);
      });
    }
    each_thread([&](int thread) {
      const Share corner = layout.share(block, 0);
      const int64_t feature = corner.feature + thread;
      if (thread >= layout.tile() || feature >= layout.features) return;
      const int64_t at = (corner.sample * layout.splits + corner.split) * layout.features + feature;
      if (layout.splits == 1) {
        out.write(at, shared[thread]);
      } else {
        scratch[at] = shared[thread];
      }
    });
  }

  PORTABLE void accumulate(const Share& share, Partial (&partials)[Width]) const {
    const auto read = source.template reader<Width>(share);
    for (int64_t first = share.begin; first < share.end; first += kLoadsInFlight * share.step) {
      // Load first and without a branch, so that the loads wait for memory together.
      Pack<Input, Width> packs[kLoadsInFlight];
      UNROLL for (int n = 0; n < kLoadsInFlight; ++n) {
        const int64_t channel = first + n * share.step;
        packs[n] = layout.load(input, share, channel < share.end ? channel : first);
      }
      UNROLL for (int n = 0; n < kLoadsInFlight; ++n) {
        const int64_t channel = first + n * share.step;
        if (channel >= share.end) break;
        UNROLL for (int i = 0; i < Width; ++i) partials[i].merge(read(packs[n].items[i], channel, i));
      }
    }
  }
};

// One launch, and a second to merge the splits if there are several.
template <int Width, class Source, class T>
cudaError_t pool(const Call& call, Source source, const T* theta, int64_t splits,
                 typename Source::Partial* scratch, Pooled<T> out) {
  using Partial = typename Source::Partial;
  const Layout<Width> layout(call.batch, call.channels, call.features, splits);
  const auto error = launch(call, Reduce<Source, T, T, Width>{layout, source, theta, scratch, out});
  if (error != cudaSuccess || splits == 1) return error;
  const Layout<1> merged(call.batch, splits, call.features, 1);
  return launch(call, Reduce<Merging<Partial>, Partial, T, 1>{merged, {}, scratch, nullptr, out});
}
