// Tensors as the kernels see them: pointers, strides in elements, and a type known at run time.
#pragma once

#include "exact/formats.h"

namespace reduce {

template <class T>
REDUCE_INLINE T load_as(const void* data, int64_t offset) {
  return static_cast<const T*>(data)[offset];
}

// uint64 wraps around.
REDUCE_INLINE int64_t load_integer(const void* data, Kind kind, int64_t offset) {
  switch (kind) {
    case Kind::kBool:
      return load_as<Bool>(data, offset);
    case Kind::kUInt8:
      return load_as<uint8_t>(data, offset);
    case Kind::kInt8:
      return load_as<int8_t>(data, offset);
    case Kind::kUInt16:
      return load_as<uint16_t>(data, offset);
    case Kind::kInt16:
      return load_as<int16_t>(data, offset);
    case Kind::kUInt32:
      return load_as<uint32_t>(data, offset);
    case Kind::kInt32:
      return load_as<int32_t>(data, offset);
    default:
      return load_as<int64_t>(data, offset);
  }
}

REDUCE_INLINE double integer_to_double(int64_t value, Kind kind) {
  return kind == Kind::kUInt64 ? static_cast<double>(static_cast<uint64_t>(value))
                               : static_cast<double>(value);
}

REDUCE_INLINE double load_float(const void* data, Kind kind, int64_t offset) {
  if (kind == Kind::kFloat32) return load_as<float>(data, offset);
  if (kind == Kind::kFloat64) return load_as<double>(data, offset);
  if (kind == Kind::kFloat16) return widen(load_as<Float16>(data, offset));
  return widen(load_as<BFloat16>(data, offset));
}

REDUCE_INLINE double load_double(const void* data, Kind kind, int64_t offset) {
  if (is_float(kind)) return load_float(data, kind, offset);
  return integer_to_double(load_integer(data, kind, offset), kind);
}

// [groups, rows], or the first two dimensions of [groups, rows, columns].
struct RowArray {
  const void* data = nullptr;
  Kind kind = Kind::kFloat32;
  int64_t row_stride = 0;
  int64_t group_stride = 0;
  // In place of group_stride, for batch dimensions that no single stride describes.
  const int64_t* group_offsets = nullptr;

  REDUCE_INLINE explicit operator bool() const { return data != nullptr; }

  REDUCE_INLINE int64_t start_of(int64_t group) const {
    return group_offsets != nullptr ? group_offsets[group] : group * group_stride;
  }

  REDUCE_INLINE int64_t offset_of(int64_t group, int64_t row) const {
    return start_of(group) + row * row_stride;
  }
};

// A contiguous list of int32 or int64.
struct IndexArray {
  const void* data = nullptr;
  bool is_int64 = true;

  REDUCE_INLINE explicit operator bool() const { return data != nullptr; }

  REDUCE_INLINE int64_t operator[](int64_t position) const {
    return is_int64 ? load_as<int64_t>(data, position) : load_as<int32_t>(data, position);
  }

  // Calls `function` with the entries' own pointer type, so that a loop need not ask each time.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
  template <class Function>
  REDUCE_INLINE auto visit(const Function& function) const {
    return is_int64 ? function(static_cast<const int64_t*>(data))
                    : function(static_cast<const int32_t*>(data));
  }
};

// A contiguous result. One without data is not wanted.
struct ResultArray {
  void* data = nullptr;
  Kind kind = Kind::kFloat32;

  REDUCE_INLINE explicit operator bool() const { return data != nullptr; }

  REDUCE_INLINE void store(int64_t position, uint64_t bits) const {
    const int size = size_of(kind);
    if (size == 4) {
      static_cast<uint32_t*>(data)[position] = static_cast<uint32_t>(bits);
    } else if (size == 8) {
      static_cast<uint64_t*>(data)[position] = bits;
    } else if (size == 2) {
      static_cast<uint16_t*>(data)[position] = static_cast<uint16_t>(bits);
    } else {
      static_cast<uint8_t*>(data)[position] = static_cast<uint8_t>(bits);
    }
  }
};

}  // namespace reduce
