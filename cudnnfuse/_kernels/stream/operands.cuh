// How a streaming pass addresses, loads and stores its operands.
#pragma once
#include "divider.cuh"
#include "vector.cuh"

// The fp32 values of one vector of channels.
template <int kLanes>
struct alignas(kLanes < 4 ? 4 * kLanes : 16) Lanes {
  float of[kLanes];
  DEVICE float& operator[](int lane) { return of[lane]; }
  DEVICE float operator[](int lane) const { return of[lane]; }
};

// The element type of small indices, which expressions compute on as floats.
struct UInt8 {
  static constexpr int kBytes = 1;
};

template <int kLanes>
struct alignas(kLanes) Bytes {
  u8 of[kLanes];
};

// The sizes of the pass's own images, and of those that a pool, an interpolation or a padding reads.
// A 2-D image has a depth of 1, and a sequence a height of 1 too.
struct Sides {
  u32 channels, height, width;
  Divider by_width;
  int source_height, source_width;
  u32 depth;
  Divider by_height;
  int source_depth;
  float scales[3];  // an interpolation's step through its input, along the depth, height and width
  int shifts[3];    // the pixels that a padding puts in front
  float fill;

  DEVICE u32 pixels() const { return depth * height * width; }
};

struct Channel {
  u32 sample, channel;
  DEVICE u32 in_batch(const Sides& sides) const { return sample * sides.channels + channel; }
};

// `channel` is the first of a thread's vector, and `row` counts the pixels of the whole batch.
struct Pixel : Channel {
  u32 row;
  DEVICE u32 line(const Sides& sides) const { return sides.by_width(row); }
  DEVICE u32 plane(const Sides& sides) const { return sides.by_height(line(sides)); }

  // These two need `sample`, so a block must keep to one. Only a volume pays for a second division.
  template <bool kIsVolume>
  DEVICE int z(const Sides& sides) const {
    return kIsVolume ? plane(sides) - sample * sides.depth : 0;
  }
  template <bool kIsVolume>
  DEVICE int y(const Sides& sides) const {
    return line(sides) - (kIsVolume ? plane(sides) : sample) * sides.height;
  }
  DEVICE int x(const Sides& sides) const { return row - line(sides) * sides.width; }
};

// An image has a row of channels for each pixel. A stack of vectors has a row for each vector.
struct Rows {
  u8* data;   // null if the tensor is absent
  u64 pitch;  // in bytes

  DEVICE bool has(Channel) const { return data; }

  template <class Element>
  DEVICE u8* address(u32 row, u32 channel) const {
    return data + u64(channel) * Element::kBytes + u64(row) * u32(pitch);
  }

  template <class Element>
  DEVICE float load(u32 row, u32 index) const {
    return Vector<Element, 1>::load_shared_by_neighbours(data + row * pitch, index)[0];
  }

  template <class Element>
  DEVICE void store(u32 row, u32 index, float value) const {
    Vector<Element, 1>::rounded({value}).store(data + row * pitch, index, CachePolicy::keep_if(true));
  }

  template <class Element, int kLanes>
  DEVICE void store(Pixel at, const Lanes<kLanes>& values) const {
    u8* to = address<Element>(at.row, at.channel);
    if constexpr (Element::kBytes == 1) {
      Bytes<kLanes> bytes;
      UNROLL for (int lane = 0; lane < kLanes; ++lane) bytes.of[lane] = u8(values[lane]);
      *reinterpret_cast<Bytes<kLanes>*>(to) = bytes;
    } else {
      Vector<Element, kLanes>::rounded(values.of).store(to, 0, CachePolicy::keep_if(true));
    }
  }

  DEVICE void increment() const { ::increment(reinterpret_cast<long long*>(data)); }
};

// A tensor that has only some of the pass's channels.
struct Slice : Rows {
  u32 first, count;
  DEVICE bool has(Channel at) const { return at.channel - first < count; }
};

// A tensor in which each group of the pass's channels is followed by zeros.
struct Padded : Rows {
  Divider by_width;
  u32 width, padding;

  DEVICE u32 place_of(u32 channel) const { return channel + by_width(channel) * padding; }

  template <class Element>
  DEVICE u8* address(u32 row, u32 channel) const { return Rows::address<Element>(row, place_of(channel)); }

  template <class Element>
  DEVICE float load(u32 row, u32 channel) const { return Rows::load<Element>(row, place_of(channel)); }

  // A group has less padding than channels, so each of its first vectors also writes one of zeros.
  template <class Element, int kLanes>
  DEVICE void store(Pixel at, const Lanes<kLanes>& values) const {
    const u32 place = place_of(at.channel), in_group = at.channel - by_width(at.channel) * width;
    Rows::store<Element>({{at.sample, place}, at.row}, values);
    if (in_group < padding) Rows::store<Element>({{at.sample, place + width}, at.row}, Lanes<kLanes>{});
  }
};

// ---- Loaders ----
//
// A loader's `Of<Element, kLanes>` has `load(sides, pixel, rows...)`, gives a float for each
// `[lane]`, and says in `kLoads` how many vectors it reads. It should hold the data as it was read
// and convert it only in `[]`, so that the loads of several pixels are in flight together.

template <bool kIsLastUse, bool kIsOptional>
struct Direct {
  template <class Element, int kLanes, class Vec = Vector<Element, kLanes>>
  struct Of : Vec {
    static constexpr int kLoads = 1;

    template <class Tensor>
    static DEVICE Of load(const Sides&, Pixel at, const Tensor& image) {
      if (kIsOptional && !image.has(at)) return {};
      const u8* from = image.template address<Element>(at.row, at.channel);
      return {Vec::load(from, 0, CachePolicy::keep_if(!kIsLastUse))};
    }
  };
};

// Neighbouring pixels read the same vector, so it goes through L1.
template <u32 kDown, u32 kAcross, u32 kDeep>
struct Upsampled {
  template <class Element, int kLanes, class Vec = Vector<Element, kLanes>>
  struct Of : Vec {
    static constexpr int kLoads = 1;

    static DEVICE Of load(const Sides& sides, Pixel at, Rows image) {
      u32 line = at.line(sides) / kDown;
      if constexpr (kDeep > 1) {
        const u32 plane = at.plane(sides);
        line -= (plane - plane / kDeep) * (sides.height / kDown);
      }
      const u32 row = line * (sides.width / kAcross) + u32(at.x(sides)) / kAcross;
      return {Vec::load_shared_by_neighbours(image.address<Element>(row, at.channel), 0)};
    }
  };
};

// The pixel's index within its sample. It reads no memory.
struct Position {
  template <class Element, int kLanes>
  struct Of {
    static constexpr int kLoads = 1;  // It takes a register, and comes with long arithmetic.
    float index;

    static DEVICE Of load(const Sides& sides, Pixel at) {
      return {float(at.row - at.sample * sides.pixels())};
    }
    DEVICE float operator[](int) const { return index; }
  };
};

// The image is channels-first, so a thread takes one element from each of its planes.
struct Planar {
  template <class Element, int kLanes, class Vec = Gathered<Element, kLanes>>
  struct Of : Vec {
    static constexpr int kLoads = 2;  // It takes twice the registers of a 16-bit vector.

    static DEVICE Of load(const Sides& sides, Pixel at, Rows image) {
      const u64 plane = sides.pixels();
      const u64 first = (u64(at.sample) * (sides.channels - 1) + at.channel) * plane + at.row;
      return {Vec::load(image.data, Strided<u64>{first, plane}, CachePolicy::keep_if(true))};
    }
  };
};
