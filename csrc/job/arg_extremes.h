// The one row that wins each minimum or maximum: the lowest source row that holds its very bits.
#pragma once

#include "job/ties.h"

namespace reduce {

// Whether a value's bits are its group's end. That is any NaN of the group, and any byte of a true
// bool. `Word` is unsigned, and as wide as the values.
template <class Word>
class HoldsExtreme {
 public:
  REDUCE_INLINE explicit HoldsExtreme(DType dtype)
      : size_bits_(static_cast<Word>(~format_of(dtype).sign(true))),
        infinity_(static_cast<Word>(is_float(dtype) ? format_of(dtype).infinity() : ~Word{0})),
        is_bool_(dtype == DType::kBool) {}

  REDUCE_INLINE bool operator()(Word value, Word end) const {
    if (sizeof(Word) == 1) return (is_bool_ && value != 0 ? 1 : value) == end;
    return (value == end) | (static_cast<Word>(value & size_bits_) > infinity_);
  }

 private:
  Word size_bits_;
  Word infinity_;
  bool is_bool_;
};

// The least key among the rows that hold the end wins. Several rows of a job with a gather may read
// one source, so there a key is source << shift | number. Elsewhere the two are the same number.
struct ArgExtremes {
  static constexpr uint64_t kNone = ~uint64_t{0};

  uint64_t* sources = nullptr;  // [groups, columns]
  uint8_t* bits = nullptr;  // if wanted: as Ties::bits, and clear, for each winner to set its own
  int shift = 0;
  uint64_t fill = kNone;  // the source of an empty group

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
