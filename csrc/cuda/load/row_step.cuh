// A step is the rows that a thread loads at once.
#pragma once

#include "cuda/device/index_checks.cuh"

namespace reduce::cuda {

// A streaming load, which leaves the cache to the table that the kernel scatters to.
struct ReadOnce {
  template <class Value>
  REDUCE_DEVICE Value operator()(const Value* value) const {
    using Bits = std::conditional_t<sizeof(Value) == 1, uint8_t, StoredBitsOf<Value>>;
    return std::bit_cast<Value>(__ldcs(reinterpret_cast<const Bits*>(value)));
  }
};

// The rows of one lane: begin, begin + spacing, ... before `end`.
struct LaneRows : RowRange {
  int spacing;
};

// The time for tiny groups goes into additions. So at these rows of a step, a lane checks whether
// it has run out of rows, and then skips the remaining additions.
constexpr __device__ bool is_worth_skipping(int row) { return row == 2 || row == 4; }

// A lane's next `kRows` rows, which it loads before it uses any. `Row` must hold their offsets, and
// `Count` the number of rows that are left.
template <int kRows, class Row = int64_t, class Count = int>
class RowStep {
 public:
  REDUCE_DEVICE explicit RowStep(LaneRows rows)
      : first_(static_cast<Row>(rows.begin)),
        spacing_(rows.spacing),
        left_(static_cast<Count>(rows.size())) {}

  REDUCE_DEVICE Row first() const { return first_; }
  REDUCE_DEVICE int spacing() const { return spacing_; }
  REDUCE_DEVICE bool has(int i) const { return i * spacing_ < left_; }

  REDUCE_DEVICE void advance(int steps = 1) {
    first_ += steps * kRows * spacing_;
    left_ -= steps * kRows * spacing_;
  }

  // Bit i is set if `holds(i)`.
  template <class Holds>
  static REDUCE_DEVICE unsigned where(const Holds& holds) {
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < kRows; ++i) bits |= holds(i) ? 1U << i : 0U;
    return bits;
  }

  REDUCE_DEVICE unsigned present() const {
    return has(kRows - 1) ? (1U << kRows) - 1 : where([&](int i) { return has(i); });
  }

  // Calls `load(i, start + row * stride)` for each row.
  template <class T, class Load>
  REDUCE_DEVICE void visit(const T* start, Row stride, const Load& load) const {
    const char* pointer = reinterpret_cast<const char*>(start + first_ * stride);
    const int64_t jump = int64_t{spacing_ * stride} * int64_t{sizeof(T)};
#pragma unroll
    for (int i = 0; i < kRows; ++i, pointer += jump) {
      pin(pointer);
      if (has(i)) load(i, reinterpret_cast<const T*>(pointer));
    }
  }

  // As visit(), but through the operand's gather if it has one. If bit i of `left_out` is set, row
  // i belongs to no group, so its entry in the gather may be any number.
  template <class T, class Load>
  REDUCE_DEVICE void gather(const Operand& operand, const T* start, const Load& load,
                            unsigned left_out = 0) const {
    if (!operand.gather) return visit(start, operand.row_stride, load);
    int64_t row[kRows];
    fetch(operand.gather.list, row);
    const auto is_read = [&](int i) { return has(i) && (left_out >> i & 1) == 0; };
    bool valid = true;
#pragma unroll
    for (int i = 0; i < kRows; ++i) valid &= !is_read(i) || operand.gather.holds(row[i]);
    if (!valid) return fail_on_order();
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (is_read(i)) load(i, start + row[i] * operand.row_stride);
    }
  }

  // Loads each row's entry of `list`. A row that is not present gets -1.
  REDUCE_DEVICE void fetch(IndexArray list, int64_t (&entry)[kRows]) const {
    fetch(list, entry, [](const auto* pointer) { return *pointer; });
  }

  template <class Read>
  REDUCE_DEVICE void fetch(IndexArray list, int64_t (&entry)[kRows], const Read& read) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) entry[i] = -1;
    const auto load = [&](int i, const auto* pointer) { entry[i] = read(pointer); };
    list.visit([&](const auto* entries) { visit(entries, 1, load); });
  }

  // Bit i is set if the job keeps row i. `mask` points to the group's mask, and `finite()` returns
  // a bit for each row that is finite.
  template <class Finite>
  REDUCE_DEVICE unsigned kept(const Grouping& grouping, const Bool* mask,
                              const Finite& finite) const {
    const auto unmasked = [&] {
      unsigned byte[kRows] = {};
      visit(mask, grouping.mask.row_stride, [&](int i, const Bool* keep) { byte[i] = keep->byte; });
      return where([&](int i) { return byte[i] != 0; });
    };
    return grouping.kept(grouping.mask ? ~0U : present(), unmasked, finite);
  }

 private:
  Row first_;
  int spacing_;
  Count left_;
};

}  // namespace reduce::cuda
