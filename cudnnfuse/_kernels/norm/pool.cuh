// The apply phases of a batch norm and activation that feed a max-pool, on channels-last images.
// The full-size activation and its gradient never exist: forward saves, for each window, the input
// value that gave the maximum, and its position in the window.
//
// Where a skip connection reads the pool's input too, the windows tile the image. Forward then
// also writes each full-size value, and backward adds the pooled gradient to the full-size ones.
#pragma once
#include "coefficients.cuh"
#include "extras.cuh"

struct Image {
  u64 taps_offset;  // in the reserve
  u32 height, width, pooled_height, pooled_width;
};

template <int kLanes>
struct alignas(kLanes) WindowTaps {
  u8 of_lane[kLanes];
};

// A pixel's share of the gradient of its one window.
template <class Op>
struct WindowShare {
  using Index = typename Op::Index;
  using Pool = typename Op::Pool;
  WindowTaps<Op::kLanes> winners;
  int own_tap;

  // Returns the window's row in the pooled tensor.
  DEVICE Index find(Index row, const Divisor& line_rows, u32 pooled_width) {
    const Index line = line_rows.quotient(row);
    const u32 x = row - line * Index(line_rows.value);
    own_tap = line % Pool::kHeight * Pool::kWidth + x % Pool::kWidth;
    return line / Pool::kHeight * pooled_width + x / Pool::kWidth;
  }

  DEVICE float of(float grad, int lane) const {
    return winners.of_lane[lane] == own_tap ? grad : 0.f;
  }
};

template <class Op>
class Pooling {
  using Vec = typename Op::Vec;
  using Index = typename Op::Index;
  using Pool = typename Op::Pool;
  using Taps = WindowTaps<Op::kLanes>;
  static constexpr int kLanes = Op::kLanes;

  struct Pixel {
    Index image;
    int y, x;
  };

  const Geometry& g;
  const Image& size;
  const typename Op::Tile tile;
  u8* const winners;
  Taps* const taps;

 public:
  DEVICE Pooling(const Geometry& g, const Image& size, int slice, const Reserve<Op>& reserve)
      : g(g),
        size(size),
        tile(g, slice, g.applied),
        winners(reserve.after_vectors()),
        taps(reinterpret_cast<Taps*>(reinterpret_cast<u8*>(reserve.statistics) +
                                         size.taps_offset)) {}

  DEVICE void forward(const void* input, u32 input_gap, void* output, u32 output_gap,
                      const ChannelRange& skip, const Coefficients<Op>& coefficients) const {
    ROLLED for (int step = tile.own_steps - 1; step >= 0; --step) {
      const Pixel pooled = pixel_at(step, size.pooled_height, size.pooled_width);
      const int top = pooled.y * Pool::kStrideY - Pool::kPadY;
      const int left = pooled.x * Pool::kStrideX - Pool::kPadX;
      float best[kLanes] = {}, winner[kLanes] = {};
      int best_tap[kLanes] = {};
      // As in torch, the first value inside the image wins if nothing beats it, even -inf.
      const int first_tap = greater(-top, 0) * Pool::kWidth + greater(-left, 0);
      auto is_inside = [&](int tap) {
        return u32(top + tap / Pool::kWidth) < size.height &&
               u32(left + tap % Pool::kWidth) < size.width;
      };
      auto row_of_tap = [&](int tap) {
        const Pixel at{pooled.image, top + tap / Pool::kWidth, left + tap % Pool::kWidth};
        return row_of(at, size.height, size.width);
      };
      sweep<lesser(Pool::kTaps, 9)>(
          Pool::kTaps, Pool::kTaps,
          [&](int tap) {
            if (!is_inside(tap)) return Vec{};
            const Index row = row_of_tap(tap);
            return Vec::load_shared_by_neighbours(Op::past_gaps(input, input_gap, row),
                                                  index_of(row));
          },
          [&](int tap, Vec values, bool) {
            if (!is_inside(tap)) return;
            const Vec input = Op::activated(values);
            float activated[kLanes];
            UNROLL for (int lane = 0; lane < kLanes; ++lane) {
              const EpilogueInputs in = coefficients.inputs(g, lane, input[lane], 0.f, 1.f);
              activated[lane] = Op::output(in);
              const float value = kMonotonic ? in.preactivation : activated[lane];
              if (tap == first_tap || value > best[lane] || value != value) {
                best[lane] = value;
                winner[lane] = values[lane];
                best_tap[lane] = tap;
              }
            }
            if constexpr (Op::kKeepsPoolInput)
              skip.store<Op>(row_of_tap(tap), tile.first_column, Vec::rounded(activated));
          });
      Taps chosen;
      UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        if (kMonotonic) best[lane] = Op::output({.preactivation = best[lane]});
        chosen.of_lane[lane] = u8(best_tap[lane]);
      }
      const Index at = tile.at(g, step);
      Vec::rounded(best).store(Op::past_gaps(output, output_gap, row_at(step)), at);
      if constexpr (!Op::kKeepsPoolInput) Vec::rounded(winner).store(winners, at);
      taps[at] = chosen;
    }
  }

  // Calls finish(index, input, gradient) for each vector of the input, with the gradients of
  // the windows that its elements won.
  template <class Finish>
  DEVICE void backward(const void* input, u32 input_gap, const void* grad, u32 grad_gap,
                       Finish finish) const {
    constexpr int kDown = (Pool::kHeight + Pool::kStrideY - 1) / Pool::kStrideY;
    constexpr int kAcross = (Pool::kWidth + Pool::kStrideX - 1) / Pool::kStrideX;
    constexpr int kWindows = kDown * kAcross;  // that can hold one pixel
    struct Window {
      Vec grad;
      Taps taps;
      int own_tap;  // negative if the window does not exist, or misses the pixel
    };
    constexpr int kStepsAhead = 4;  // only one vector of the input is in flight in registers
    auto input_at = [&](int step) { return Op::past_gaps(input, input_gap, row_at(step)); };

    ROLLED for (int step = 0; step < tile.own_steps; ++step) {
      if (step + kStepsAhead < tile.own_steps) {
        prefetch_to_l2(Vec::address(input_at(step + kStepsAhead), tile.at(g, step + kStepsAhead)));
      }
      const Vec values = Vec::load(input_at(step), tile.at(g, step), CachePolicy::keep_if(false));
      const Pixel pixel = pixel_at(step, size.height, size.width);
      const u32 y = pixel.y + Pool::kPadY, x = pixel.x + Pool::kPadX;
      float total[kLanes] = {};
      sweep<lesser(kWindows, 4)>(
          kWindows, kWindows,
          [&](int i) {
            const int up = i / kAcross, back = i % kAcross;
            const Pixel pooled{pixel.image, int(y / Pool::kStrideY) - up,
                               int(x / Pool::kStrideX) - back};
            const int row = y % Pool::kStrideY + up * Pool::kStrideY;
            const int column = x % Pool::kStrideX + back * Pool::kStrideX;
            Window window{{}, {}, -1};
            if (row < Pool::kHeight && column < Pool::kWidth &&
                u32(pooled.y) < size.pooled_height && u32(pooled.x) < size.pooled_width) {
              const Index grad_row = row_of(pooled, size.pooled_height, size.pooled_width);
              const Index at = index_of(grad_row);
              window = {Vec::load_shared_by_neighbours(Op::past_gaps(grad, grad_gap, grad_row), at),
                        taps[at], row * Pool::kWidth + column};
            }
            return window;
          },
          [&](int, const Window& window, bool) {
            if (window.own_tap < 0) return;
            UNROLL for (int lane = 0; lane < kLanes; ++lane) {
              if (window.taps.of_lane[lane] == window.own_tap) total[lane] += window.grad[lane];
            }
          });
      finish(tile.at(g, step), values, total);
    }
  }

 private:
  // An activation such as ReLU is monotonic, so it can be applied after the maximum is known.
  static constexpr bool kMonotonic = Op::kSelects;

  DEVICE Index row_at(int step) const { return tile.template row_at<Index>(g, step); }

  DEVICE Pixel pixel_at(int step, u32 height, u32 width) const {
    const Index pixel = row_at(step), line = pixel / width;
    return {line / height, int(line % height), int(pixel % width)};
  }

  static DEVICE Index row_of(Pixel pixel, u32 height, u32 width) {
    return (pixel.image * height + pixel.y) * width + pixel.x;
  }

  DEVICE Index index_of(Index row) const { return row * Index(g.row_vectors) + tile.first_column; }
};
