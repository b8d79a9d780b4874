// Tensors as the kernels see them: pointers, strides in elements, and a type known at run time.
#pragma once

#include "exact/formats.h"

namespace reduce {

template <class T>
REDUCE_INLINE T load_as(const void* data, int64_t offset) {
  return static_cast<const T*>(data)[offset];
}

REDUCE_INLINE double integer_to_double(int64_t value, DType dtype) {
  return dtype == DType::kUInt64 ? static_cast<double>(static_cast<uint64_t>(value))
                                 : static_cast<double>(value);
}

REDUCE_INLINE double load_float(const void* data, DType dtype, int64_t offset) {
  return with_float_type(dtype, [=]<class T>(T) { return as_double(load_as<T>(data, offset)); });
}

REDUCE_OUTLINE double load_integer(const void* data, DType dtype, int64_t offset) {
  return with_integer_type(dtype, [=]<class T>(T) { return as_double(load_as<T>(data, offset)); });
}

REDUCE_INLINE double load_double(const void* data, DType dtype, int64_t offset) {
  return is_float(dtype) ? load_float(data, dtype, offset) : load_integer(data, dtype, offset);
}

// An array of shape [groups, rows], or the first two dimensions of one of shape [groups, rows,
// columns].
struct RowArray {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t row_stride = 0;
  int64_t group_stride = 0;
  // If given, the offset of each group, which replaces group_stride. It is for batch dimensions
  // that no single stride describes.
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

  template <class Entry>
  static IndexArray of(const Entry* entries) {
    return {entries, sizeof(Entry) == 8};
  }

  REDUCE_INLINE explicit operator bool() const { return data != nullptr; }

  REDUCE_INLINE int64_t operator[](int64_t position) const {
    return is_int64 ? load_as<int64_t>(data, position) : load_as<int32_t>(data, position);
  }

  // Calls `function` with an int32 or int64 pointer to the entries, so that a loop need not test
  // the type for each entry.
  REDUCE_CALLS_EITHER_SIDE
  template <class Function>
  REDUCE_INLINE auto visit(const Function& function) const {
    return is_int64 ? function(static_cast<const int64_t*>(data))
                    : function(static_cast<const int32_t*>(data));
  }
};

// Says which source row of an array each row of a job reads. Without a list, each row reads the
// source row of the same number.
struct Gather {
  IndexArray list;
  int64_t source_rows = 0;
  bool checks_unread = false;  // whether to check even the entries that no group reads

  REDUCE_INLINE explicit operator bool() const { return static_cast<bool>(list); }
  REDUCE_INLINE int64_t operator[](int64_t row) const { return list ? list[row] : row; }

  // Whether `entry` is the number of a source row.
  REDUCE_INLINE bool holds(int64_t entry) const {
    return static_cast<uint64_t>(entry) < static_cast<uint64_t>(source_rows);
  }
};

// An array of shape [groups, rows, columns], whose rows may be read through a gather.
struct Operand : RowArray {
  int64_t column_stride = 0;
  Gather gather;

  REDUCE_INLINE bool has_source(int64_t row) const { return !gather || gather.holds(gather[row]); }

  REDUCE_INLINE double at(int64_t group, int64_t row, int64_t column) const {
    return load_double(data, dtype, offset_of(group, gather[row]) + column * column_stride);
  }
};

// An operand, such as the weights, that has one column for each head of another operand. A head is
// `span` adjacent columns. With a column stride of 0 there are no heads, and one value serves the
// whole row.
struct Factor : Operand {
  int64_t span = 1;

  REDUCE_INLINE bool has_heads() const { return column_stride != 0; }

  REDUCE_INLINE int64_t head_of(int64_t column) const {
    if (!has_heads()) return 0;
    return span == 1 ? column : column / span;
  }
};

// Stores the low bits of `bits` as element `position` of an array of `dtype`.
REDUCE_INLINE void store_as(DType dtype, void* data, int64_t position, uint64_t bits) {
  with_word_type(dtype, [=]<class Word>(Word /*zero*/) REDUCE_INLINE_LAMBDA {
    static_cast<Word*>(data)[position] = static_cast<Word>(bits);
  });
}

}  // namespace reduce
