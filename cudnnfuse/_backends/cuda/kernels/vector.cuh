// Up to 16 bytes of elements, moved in one access and computed on as floats.
#pragma once
#include "hardware.cuh"

#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")  // code that runs once a slice is paid for by its size

template <class T>
DEVICE constexpr T lesser(T a, T b) { return a < b ? a : b; }

template <class T>
DEVICE constexpr T greater(T a, T b) { return a < b ? b : a; }

struct Float32 {
  static constexpr int kBytes = 4;
  static DEVICE float get(const u32* words, int lane) { return __uint_as_float(words[lane]); }
};

struct Float16 {
  static constexpr int kBytes = 2;
  static DEVICE float get(const u32* words, int lane) {
    return half_to_float(u16(words[lane / 2] >> lane % 2 * 16));
  }
  static DEVICE u32 round(float low, float high) { return round_to_halves(low, high); }
};

struct BFloat16 {
  static constexpr int kBytes = 2;
  static DEVICE float get(const u32* words, int lane) {
    return __uint_as_float(lane % 2 ? words[lane / 2] & 0xffff0000u : words[lane / 2] << 16);
  }
  static DEVICE u32 round(float low, float high) { return round_to_bfloats(low, high); }
};

template <class Element, int kLanes>
struct alignas(kLanes * Element::kBytes < 4 ? 4 : kLanes * Element::kBytes) Vector {
  static constexpr int kBytes = kLanes * Element::kBytes;
  static constexpr int kWords = (kBytes + 3) / 4;
  u32 words[kWords];

  DEVICE float operator[](int lane) const { return Element::get(words, lane); }

  DEVICE void unpack(float (&values)[kLanes]) const {
    UNROLL for (int lane = 0; lane < kLanes; ++lane) values[lane] = (*this)[lane];
  }

  static DEVICE Vector rounded(const float (&values)[kLanes]) {
    Vector result;
    UNROLL for (int w = 0; w < kWords; ++w) {
      if constexpr (Element::kBytes == 4) {
        result.words[w] = __float_as_uint(values[w]);
      } else {
        result.words[w] = Element::round(values[2 * w], values[lesser(2 * w + 1, kLanes - 1)]);
      }
    }
    return result;
  }

  // Tensors are indexed in whole vectors.
  template <class Index>
  static DEVICE const u8* address(const void* tensor, Index at) {
    return static_cast<const u8*>(tensor) + u64(at) * kBytes;
  }

  template <class Index>
  static DEVICE Vector load(const void* tensor, Index at, CachePolicy policy) {
    Vector result;
    load_words<kBytes>(result.words, address(tensor, at), policy);
    return result;
  }

  // For data that neighbouring threads read too, and so should pass through L1.
  template <class Index>
  static DEVICE Vector load_shared_by_neighbours(const void* tensor, Index at) {
    if constexpr (kBytes == 2) {
      return {{*reinterpret_cast<const u16*>(address(tensor, at))}};
    } else {
      return *reinterpret_cast<const Vector*>(address(tensor, at));
    }
  }

  template <class Index>
  DEVICE void store(void* tensor, Index at, CachePolicy policy) const {
    store_words<kBytes>(const_cast<u8*>(address(tensor, at)), words, policy);
  }
};
