// The argmin or argmax of each group and column: the lowest source row that holds the exact bits of
// the extreme.
#pragma once

#include "job/ties.h"

namespace reduce {

// Tests whether a value has the bits of its group's extreme. Any NaN of the group passes, since it
// made the extreme a NaN. For bools, any nonzero byte counts as true. `Word` is the unsigned
// integer with the size of the values.
template <class Word>
class HoldsExtreme {
 public:
  REDUCE_INLINE explicit HoldsExtreme(DType dtype)
      : magnitude_mask_(static_cast<Word>(~format_of(dtype).sign(true))),
        infinity_(static_cast<Word>(is_float(dtype) ? format_of(dtype).infinity() : ~Word{0})),
        is_bool_(dtype == DType::kBool) {}

  REDUCE_INLINE bool operator()(Word value, Word extreme) const {
    if (sizeof(Word) == 1) return (is_bool_ && value != 0 ? 1 : value) == extreme;
    return (value == extreme) | (static_cast<Word>(value & magnitude_mask_) > infinity_);
  }

 private:
  Word magnitude_mask_;
  Word infinity_;  // all ones for integers, so that no integer counts as a NaN
  bool is_bool_;
};

// Where a job's arg-extremes go, and the keys by which they are chosen. Among the rows that hold
// the extreme, the row with the least key is the arg-extreme.
//
// With a gather, several rows of a job may read the same source row. The key is then
// `source << shift | number`, where `number` is the row's number in the job. Without a gather, the
// source and the number are equal and `shift` is 0.
struct ArgExtremes {
  static constexpr uint64_t kNone = ~uint64_t{0};

  uint64_t* sources = nullptr;  // [groups, columns]
  uint8_t* bits = nullptr;      // if wanted: a zeroed Ties::bits, in which each arg-extreme is set
  int shift = 0;
  uint64_t fill = kNone;  // the source that is stored for an empty group

  REDUCE_INLINE explicit operator bool() const { return sources != nullptr; }

  REDUCE_INLINE uint64_t key_of(int64_t source, int64_t number) const {
    return static_cast<uint64_t>(source) << shift | static_cast<uint64_t>(number);
  }

  REDUCE_INLINE uint64_t source_of(uint64_t key) const {
    return key == kNone ? fill : key >> shift;
  }

  REDUCE_INLINE uint64_t number_of(uint64_t key) const {
    return shift == 0 ? key : key & ((uint64_t{1} << shift) - 1);
  }
};

}  // namespace reduce
