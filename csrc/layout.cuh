// How blocks and threads share a contiguous [batch, channels, features] tensor.
#pragma once

#include "launch.cuh"

// `Width` adjacent elements, moved in one instruction.
template <class T, int Width>
struct alignas(alignof(T) * Width) Pack {
  T items[Width];
};

// One thread's share: `Width` features from `feature`, of channels `begin, begin + step, ... < end`.
struct Share {
  int64_t sample, split, feature;
  int64_t begin, end, step;
};

// A block takes one sample, one split of its channels and one tile of features. Its threads form
// rows of `lanes`: a row covers the tile in one coalesced access, and rows take channels in turn.
template <int Width>
struct Layout {
  static constexpr int kNarrowestTile = 8;
  static constexpr int kBlocksToFillCard = 512;

  int64_t batch, channels, features, splits, channels_per_split;
  int lanes = 32;

  // `features` is a multiple of `Width`.
  Layout(int64_t batch, int64_t channels, int64_t features, int64_t splits)
      : batch(batch), channels(channels), features(features), splits(splits),
        channels_per_split(ceil_div(channels, splits)) {
    while (tile() > kNarrowestTile && (wants_blocks() || tile() >= 2 * features)) lanes /= 2;
  }

  // A narrower tile makes more blocks and more rows, which helps while each row has channels left.
  bool wants_blocks() const {
    return blocks() < kBlocksToFillCard && 2 * (kThreads / lanes) <= channels_per_split;
  }

  PORTABLE int tile() const { return lanes * Width; }
  PORTABLE unsigned tiles() const { return unsigned(features + tile() - 1) / unsigned(tile()); }
  PORTABLE int64_t blocks() const { return batch * splits * tiles(); }

  // A thread whose features lie past the last gets `feature >= features`, and must do nothing.
  PORTABLE Share share(unsigned block, int thread) const {
    const unsigned strip = block / tiles();
    const int64_t split = strip % unsigned(splits);
    const int64_t begin = split * channels_per_split, end = begin + channels_per_split;
    return {strip / unsigned(splits),
            split,
            int64_t(block % tiles()) * tile() + thread % lanes * Width,
            begin + thread / lanes,
            end < channels ? end : channels,
            kThreads / lanes};
  }

  template <class T>
  PORTABLE Pack<T, Width> load(const T* tensor, const Share& share, int64_t channel) const {
    return *reinterpret_cast<const Pack<T, Width>*>(tensor + offset(share, channel));
  }

  template <class T>
  PORTABLE void store(T* tensor, const Share& share, int64_t channel, Pack<T, Width> pack) const {
    *reinterpret_cast<Pack<T, Width>*>(tensor + offset(share, channel)) = pack;
  }

  PORTABLE int64_t offset(const Share& share, int64_t channel) const {
    return (share.sample * channels + channel) * features + share.feature;
  }
};
