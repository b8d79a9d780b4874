// How elementwise operations load a few adjacent columns of one row from an array of any float
// type, and store them to another.
#pragma once

#include "elementwise/members.h"
#include "exact/rounding.h"
#include "job/ties.h"

namespace reduce {

// `kCount` adjacent elements. A GPU moves a pack with one instruction if its size is a power of
// two, up to 16 bytes.
template <class T, int kCount>
struct alignas(kCount == 3 ? sizeof(T) : min<size_t>(sizeof(T) * kCount, 16)) Pack {
  T element[kCount];

  REDUCE_INLINE const T& operator[](int i) const { return element[i]; }

  REDUCE_CALLS_EITHER_SIDE
  template <class Make>
  static REDUCE_INLINE Pack of(const Make& make) {
    Pack pack;
    for (int i = 0; i < kCount; ++i) pack.element[i] = make(i);
    return pack;
  }

  static REDUCE_INLINE Pack all(T value) {
    return of([=](int /*i*/) REDUCE_INLINE_LAMBDA { return value; });
  }

  static REDUCE_INLINE Pack load(const T* first, int64_t stride) {
#ifdef __CUDA_ARCH__
    if (stride == 1 && reinterpret_cast<uintptr_t>(first) % alignof(Pack) == 0)
      return *reinterpret_cast<const Pack*>(first);
#else
    if (stride == 1) return of([=](int i) REDUCE_INLINE_LAMBDA { return first[i]; });
#endif
    return of([=](int i) REDUCE_INLINE_LAMBDA { return first[i * stride]; });
  }

  // On a GPU, `first` must have the pack's alignment.
  REDUCE_INLINE void store(T* first) const {
#ifdef __CUDA_ARCH__
    *reinterpret_cast<Pack*>(first) = *this;
#else
    for (int i = 0; i < kCount; ++i) first[i] = element[i];
#endif
  }
};

// An operand with a row for each group. row_of() gives the offset of the row that a member reads.
struct OfGroups : Factor {
  REDUCE_INLINE int64_t row_of(const Member& member) const { return member.group * row_stride; }
};

// An operand with a row for each member or, if `is_gathered`, for each source row.
struct OfRows : Factor {
  bool is_gathered = false;

  REDUCE_INLINE int64_t row_of(const Member& member) const {
    return offset_of(member.group, is_gathered ? member.source : member.row);
  }
};

// A read-only view of Ties::bits.
struct TieBits {
  const uint8_t* bits = nullptr;
  int64_t row_bytes = 0;

  REDUCE_INLINE explicit operator bool() const { return bits != nullptr; }

  // The byte that holds the bit for this member and column.
  REDUCE_INLINE const uint8_t* at(int64_t number, int64_t column) const {
    return bits + number * row_bytes + static_cast<uint64_t>(column) / kTiesPerByte;
  }
};

template <class Work, class T>
REDUCE_INLINE Work as_work(T value) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<Work>(value);
  } else {
    return static_cast<Work>(as_real(value));
  }
}

// The `kCount` columns of one member from column `first` on, with arithmetic in the type `Work`. If
// heads have several columns, a tile must lie within one head.
template <class Work, int kWidth>
struct Tile {
  using Values = Pack<Work, kWidth>;
  static constexpr int kCount = kWidth;

  Member member;
  int64_t first;

  // Loads the tile's columns from an array of floats, which may be float64 only if Work is double.
  template <class Array>
  REDUCE_INLINE Values load(const Array& array) const {
    if (sizeof(Work) == 8 && array.dtype == DType::kFloat64) return load_as<Work>(array);
    if (array.dtype == DType::kFloat32) return load_as<float>(array);
    return array.dtype == DType::kFloat16 ? load_as<Float16>(array) : load_as<BFloat16>(array);
  }

  // Loads the tile's columns from an array of int32, int64 or Work.
  REDUCE_INLINE Values load_exact(const OfGroups& array) const {
    if (array.dtype == DType::kInt32) return load_as<int32_t>(array);
    return array.dtype == DType::kInt64 ? load_as<int64_t>(array) : load_as<Work>(array);
  }

  // Gives every column the number `value(group)`, for the member's group.
  REDUCE_CALLS_EITHER_SIDE
  template <class Value>
  REDUCE_INLINE Values of_groups(const Value& value) const {
    return Values::all(static_cast<Work>(value(member.group)));
  }

  // Sets each element i to `make(i)`, which must read no other element of `values`.
  REDUCE_CALLS_EITHER_SIDE
  template <class Make>
  static REDUCE_INLINE void set(Values& values, const Make& make) {
    values = Values::of(make);
  }

  // Sets to zero the values that are not ties. The tile must lie within one byte of ties.
  REDUCE_INLINE void keep_ties(Values& values, const TieBits& ties) const {
    const unsigned tie_bits = *ties.at(member.number, first) >> (first & (kTiesPerByte - 1));
    set(values, [&](int i) REDUCE_INLINE_LAMBDA { return has_tie(tie_bits, i) ? values[i] : 0; });
  }

 private:
  template <class T, class Array>
  REDUCE_INLINE Values load_as(const Array& array) const {
    const T* start = static_cast<const T*>(array.data) + array.row_of(member);
    if (!array.has_heads() || array.span > 1)
      return Values::all(as_work<Work>(start[array.head_of(first) * array.column_stride]));
    const auto raw =
        Pack<T, kCount>::load(start + first * array.column_stride, array.column_stride);
    return Values::of([&](int i) REDUCE_INLINE_LAMBDA { return as_work<Work>(raw[i]); });
  }
};

// A contiguous array with a row for each member.
struct Destination {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t columns = 0;

  // Stores the values in member `number`'s row from column `first` on, rounding each once. `dtype`
  // is a float type, and may be float64 only if Work is double.
  template <class Work, int kCount>
  REDUCE_INLINE void store(int64_t number, int64_t first, const Pack<Work, kCount>& values) const {
    const auto store_as = [&]<class T>(T /*zero*/) REDUCE_INLINE_LAMBDA {
      using Bits = StoredBitsOf<T>;
      Pack<Bits, kCount>::of([&](int i) REDUCE_INLINE_LAMBDA {
        return static_cast<Bits>(round_to(values[i], kDTypeOf<T>));
      }).store(static_cast<Bits*>(data) + number * columns + first);
    };
    if (sizeof(Work) == 8 && dtype == DType::kFloat64) return store_as(Work{});
    if (dtype == DType::kFloat32) return store_as(float{});
    return dtype == DType::kFloat16 ? store_as(Float16{}) : store_as(BFloat16{});
  }
};

}  // namespace reduce
