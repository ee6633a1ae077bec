// The operands that only some variants have. The others never read them.
#pragma once
#include "tile.cuh"

struct Divisor {
  u64 value;
  Divider of_32_bits;

  template <class Index>
  DEVICE Index quotient(Index number) const {
    if constexpr (sizeof(Index) == 4) return of_32_bits(number);
    return number / value;
  }
};

// A range of an op's channels, as a channels-last tensor of their own.
struct ChannelRange {
  u8* data;
  u64 pitch;  // in bytes
  u32 first_channel, channels;

  template <class Op>
  DEVICE bool has_column(u32 column) const {
    return column * Op::kLanes - first_channel < channels;
  }

  // Columns outside the range read as zeros.
  template <class Op>
  DEVICE typename Op::Vec load(typename Op::Index row, u32 column, CachePolicy policy) const {
    if (!has_column<Op>(column)) return {};
    return Op::Vec::load(data + row * pitch, column - first_channel / Op::kLanes, policy);
  }

  template <class Op>
  DEVICE void store(typename Op::Index row, u32 column, const typename Op::Vec& values) const {
    if (has_column<Op>(column))
      values.store(data + row * pitch, column - first_channel / Op::kLanes);
  }
};

// A vector that is added to a group or instance norm's input. `data` may be null.
struct Shift {
  void* data;
  u32 pitch, is_16_bit;  // the pitch is 0 if all samples share it
};

// One channel of each shift. The bits stay raw until they are needed, so no thread waits for them.
struct ShiftBits {
  u32 words[2];
};

struct Extras {
  const float* sample_scale;
  const float* slopes;
  void* sum;  // forward: the result of the add before the norm; backward: its other gradient
  // The extra outputs or the split outputs. In backward, their gradients.
  ChannelRange ranges[4];
  Divisor sample_rows, line_rows;
  int affine_pitch;  // of the weights and the biases, as for a shift
  Shift shifts[2];   // in backward, the first gets the partial sums of their gradient

  DEVICE ShiftBits load_shifts(int sample, int channel) const {
    ShiftBits bits{};
    UNROLL for (int i = 0; i < 2; ++i) {
      const auto [data, pitch, is_16_bit] = shifts[i];
      const u32 at = sample * pitch + channel;
      if (data && is_16_bit) bits.words[i] = static_cast<const u16*>(data)[at];
      if (data && !is_16_bit) bits.words[i] = static_cast<const u32*>(data)[at];
    }
    return bits;
  }

  template <class Op>
  DEVICE float total_shift(const ShiftBits& bits) const {
    auto value = [&](int i) {
      return shifts[i].is_16_bit ? Op::Element::get(bits.words + i, 0)
                                 : __uint_as_float(bits.words[i]);
    };
    return value(0) + value(1);
  }

  template <class Op>
  DEVICE const ChannelRange& split_with(u32 column) const {
    int split = 0;
    UNROLL for (int i = 1; i < Op::kSplits; ++i)
      split += column * Op::kLanes >= ranges[i].first_channel;
    return ranges[split];
  }

  template <class Op>
  DEVICE float scale_at(typename Op::Index row) const {
    if constexpr (Op::kScalesSamples) return sample_scale[sample_rows.quotient(row)];
    return 1.f;
  }
};
