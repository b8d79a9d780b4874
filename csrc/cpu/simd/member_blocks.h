// Runs elementwise formulas and dot products on one MemberBlock at a time. Each load, arithmetic
// step and store is then one simple loop, which the compiler vectorises, and each dtype is examined
// once for the whole MemberBlock.
#pragma once

#include "cpu/simd/vectors.h"

namespace reduce::cpu::REDUCE_SET {

// The few arrays that a formula needs, of this many elements each, fit the L1 cache.
inline constexpr int kMemberBlockElements = 512;
// The most members in a MemberBlock.
inline constexpr int kMemberBlockRows = 128;

// A MemberBlock is `width` columns, from column `first` on, of each of `rows` members. A formula
// takes it in place of a Tile.
//
// The formulas are built for any processor, and so cannot force these functions inline, which are
// built for one instruction set. The formulas' callers inline both, with the `flatten` attribute.
template <class Work>
struct MemberBlock {
  struct Values {
    alignas(64) Work element[kMemberBlockElements];

    const Work& operator[](int i) const { return element[i]; }
  };

  const Member* members;
  int rows;
  int64_t first;
  int width;
  bool keeps_all;
  // Whether there are several members, all kept, whose groups and rows rise in equal steps.
  bool is_even = false;

  template <class Make>
  void set(Values& values, const Make& make) const {
    for (int i = 0, count = rows * width; i < count; ++i) values.element[i] = make(i);
  }

  // load() and load_exact() take the same types as in a Tile. Members that are not kept read as
  // zeros.
  template <class Array>
  __attribute__((noinline)) Values load(const Array& array) const {
    Values values;
    // If the members share a short row of the array, or their rows lie back to back, it is enough
    // to load one row.
    const bool has_step =
        is_even && (array.group_offsets == nullptr || members[0].group == members[1].group);
    const int64_t step = has_step ? array.row_of(members[1]) - array.row_of(members[0]) : -1;
    Array joined = array;
    joined.column_stride = joined.span = 1;
    if (step == 0 && width < kVectorLanes) {
      first_member(width).load_floats(array, values);
      repeat_first_row(values);
    } else if (step == width && (width == 1 || (array.column_stride == 1 && array.span == 1))) {
      first_member(rows * width).load_floats(joined, values);
    } else if (step == 1 && !array.has_heads()) {
      Values column;
      first_member(rows).load_floats(joined, column);
      width == 3 ? repeat(column, 3, values) : repeat(column, width, values);
    } else {
      load_floats(array, values);
    }
    return values;
  }

  Values load_exact(const OfGroups& array) const {
    return is_float(array.dtype) ? load(array) : load_integers(array);
  }

  template <class Value>
  Values of_groups(const Value& value) const {
    Values values;
    for_each_row(values, [&](const Member& member, Work* row, int count) REDUCE_INLINE_LAMBDA {
      const auto group_value = static_cast<Work>(value(member.group));
      for (int c = 0; c < count; ++c) row[c] = group_value;
    });
    return values;
  }

  // Clears each value that is not a tie. Column `first` must be the first of a byte of tie bits.
  __attribute__((noinline)) void keep_ties(Values& values, const TieBits& ties) const {
    using Words = Vector<BitsOf<Work>, kTiesPerByte>;
    for_each_row(values, [&](const Member& member, Work* row, int count) REDUCE_INLINE_LAMBDA {
      const uint8_t* byte = ties.at(member.number, first);
      int c = 0;
      for (; c + kTiesPerByte <= count; c += kTiesPerByte, ++byte) {
        Words words;
        memcpy(&words, row + c, sizeof words);
        words &= Words((Words{1, 2, 4, 8, 16, 32, 64, 128} & *byte) != 0);
        memcpy(row + c, &words, sizeof words);
      }
      for (; c < count; ++c) row[c] = has_tie(*byte, c % kTiesPerByte) ? row[c] : 0;
    });
  }

  __attribute__((noinline)) void clear_dropped(Values& values) const {
    if (keeps_all) return;
    for_each_row(values, [](const Member& /*member*/, Work* /*row*/, int /*count*/) {});
  }

 private:
  MemberBlock first_member(int columns) const { return {members, 1, first, columns, keeps_all}; }

  // The compiler vectorises the loop for points. Other rows are copied in ever longer stretches.
  REDUCE_INLINE void repeat_first_row(Values& values) const {
    const int64_t count = rows * width;
    if (width == 3) {
      const Work point[] = {values[0], values[1], values[2]};
#pragma GCC unroll 1
      for (int64_t r = 0; r < rows; ++r) {
        for (int c = 0; c < 3; ++c) values.element[3 * r + c] = point[c];
      }
      return;
    }
    for (int64_t done = width; done < count; done *= 2)
      std::copy_n(values.element, min(done, count - done), values.element + done);
  }

  // Gives each member its entry of `column` in all `count` columns. A constant count lets the
  // compiler fill a vector with several members.
  REDUCE_INLINE void repeat(const Values& column, int count, Values& values) const {
#pragma GCC unroll 1
    for (int64_t r = 0, end = rows; r < end; ++r) {
      for (int c = 0; c < count; ++c) values.element[r * count + c] = column.element[r];
    }
  }

  template <class Array>
  __attribute__((noinline)) void load_floats(const Array& array, Values& values) const {
    if (array.dtype == DType::kFloat32) {
      load_as<float>(array, values);
    } else if (array.dtype == DType::kFloat16) {
      load_as<Float16>(array, values);
    } else if (array.dtype == DType::kBFloat16) {
      load_as<BFloat16>(array, values);
    } else if constexpr (sizeof(Work) == 8) {
      load_as<Work>(array, values);
    }
  }

  __attribute__((noinline)) Values load_integers(const OfGroups& array) const {
    Values values;
    array.dtype == DType::kInt32 ? load_as<int32_t>(array, values)
                                 : load_as<int64_t>(array, values);
    return values;
  }

  // Calls `visit(member, its row of values, count)` for each member that is kept, and clears the
  // other rows. `count` is `width`, which the caller may pass as a constant.
  template <class Visit>
  REDUCE_INLINE void for_each_row(Values& values, int count, const Visit& visit) const {
    const MemberBlock self = *this;
    for (int r = 0; r < self.rows; ++r) {
      Work* row = values.element + r * count;
      if (self.members[r].is_kept()) {
        visit(self.members[r], row, count);
      } else {
        memset(row, 0, count * sizeof(Work));
      }
    }
  }

  // With a constant width, the loops over a scalar or a point unroll.
  template <class Visit>
  REDUCE_INLINE void for_each_row(Values& values, const Visit& visit) const {
    if (width == 1) return for_each_row(values, 1, visit);
    width == 3 ? for_each_row(values, 3, visit) : for_each_row(values, width, visit);
  }

  template <class T, class Array>
  REDUCE_INLINE void load_as(const Array array, Values& values) const {
    const auto* data = static_cast<const T*>(array.data);
    if (width == 1 || !array.has_heads()) {
      const T* start = data + array.head_of(first) * array.column_stride;
      return for_each_row(values,
                          [&](const Member& member, Work* row, int count) REDUCE_INLINE_LAMBDA {
                            const Work value = as_work<Work>(start[array.row_of(member)]);
                            for (int c = 0; c < count; ++c) row[c] = value;
                          });
    }
    if (array.span == 1 && array.column_stride == 1) {
      // The rows may lie anywhere in memory, so if they are wide, all of them are prefetched first.
      for (int r = 0; r < rows && width >= kVectorLanes; ++r) {
        if (members[r].is_kept()) __builtin_prefetch(data + first + array.row_of(members[r]));
      }
      const auto copy = [&, start = data + first](const Member& member, Work* __restrict row,
                                                  int count) REDUCE_INLINE_LAMBDA {
        const T* source = start + array.row_of(member);
        for (int c = 0; c < count; ++c) row[c] = as_work<Work>(source[c]);
      };
      return width == 3 ? for_each_row(values, 3, copy) : for_each_row(values, width, copy);
    }
    int64_t offset[kMemberBlockElements];
    for (int c = 0; c < width; ++c) offset[c] = array.head_of(first + c) * array.column_stride;
    for_each_row(values, width,
                 [&](const Member& member, Work* row, int count) REDUCE_INLINE_LAMBDA {
                   const T* source = data + array.row_of(member);
#pragma GCC unroll 1
                   for (int c = 0; c < count; ++c) row[c] = as_work<Work>(source[offset[c]]);
                 });
  }
};

template <class Work>
__attribute__((noinline)) void store_rounded(const Destination& result, int64_t position,
                                             const Work* values, int count) {
  with_float_type(result.dtype, [=]<class T>(T /*zero*/) {
    using Bits = StoredBitsOf<T>;
    Bits* __restrict stored = static_cast<Bits*>(result.data) + position;
    for (int i = 0; i < count; ++i) stored[i] = static_cast<Bits>(round_to(values[i], kDTypeOf<T>));
  });
}

// Calls `visit(MemberBlock)` until the members in `numbers` are covered, in order. A MemberBlock
// holds all columns of several members, or else some columns of one member. In the second case,
// either it starts and ends at multiples of `grain` columns, or it crosses no such multiple.
template <class Work, class Visit>
REDUCE_INLINE void for_each_member_block(const Members& members, RowRange numbers, int64_t grain,
                                         const Visit& visit) {
  const int64_t columns = members.columns;
  const auto most_rows =
      static_cast<int>(std::clamp<int64_t>(kMemberBlockElements / columns, 1, kMemberBlockRows));
  const int64_t step = grain > kMemberBlockElements ? grain : kMemberBlockElements / grain * grain;
  MemberCursor cursor(members, numbers.begin);
  Member taken[kMemberBlockRows];
  for (int64_t number = numbers.begin; number < numbers.end; number += most_rows) {
    const auto rows = static_cast<int>(min<int64_t>(most_rows, numbers.end - number));
    const bool keeps_all = cursor.take(taken, rows);
    const bool has_lone_rows = members.layout == GroupLayout::kPadded && members.rows == 1;
    const bool is_even = rows > 1 && keeps_all && members.layout != GroupLayout::kIndex &&
                         !members.gather &&
                         (has_lone_rows || taken[0].group == taken[rows - 1].group);
    for (int64_t start = 0; start < columns; start += step) {
      const int64_t end = min(columns, start + step);
      for (int64_t first = start; first < end; first += kMemberBlockElements)
        visit(MemberBlock<Work>{taken, rows, first,
                                static_cast<int>(min<int64_t>(kMemberBlockElements, end - first)),
                                keeps_all, is_even});
    }
  }
}

template <class Formula, class Work>
__attribute__((flatten)) void store_member_blocks(const Members& members,
                                                  const Store<Formula, Work>& op,
                                                  RowRange numbers) {
  for_each_member_block<Work>(
      members, numbers, 1, [&](const MemberBlock<Work>& block) REDUCE_INLINE_LAMBDA {
        auto values = op.formula(block);
        block.clear_dropped(values);
        store_rounded(op.result, block.members[0].number * members.columns + block.first,
                      values.element, block.rows * block.width);
      });
}

inline void store_formula(const Members& members, const ElementwiseOp& op, RowRange numbers) {
  std::visit(
      [&]<class Op>(const Op& typed_op) {
        if constexpr (kTakesMemberBlocks<Op>) store_member_blocks(members, typed_op, numbers);
      },
      op);
}

template <int kCount, class Work>
REDUCE_INLINE Work total_in_pairs(const Work* partial) {
  if constexpr (kCount == 1) {
    return partial[0];
  } else {
    Work pairs[kCount / 2];
#pragma GCC unroll 1
    for (int i = 0; i < kCount / 2; ++i) pairs[i] = partial[2 * i] + partial[2 * i + 1];
    return total_in_pairs<kCount / 2>(pairs);
  }
}

// Sums the products of each head in the order that elementwise/dots.h fixes. Only the first
// `kPartials` of that order's partial sums are kept, so the other sums must get no column.
template <class Work, int kPartials>
__attribute__((flatten)) void add_products(const Members& members, const Dots& dots,
                                           RowRange numbers) {
  Work partial[kPartials] = {};
  const auto add = [&](const Work* terms, int count) {
#pragma GCC unroll 1  // The compiler vectorises this loop only if it is not unrolled.
    for (int i = 0; i < count; ++i) partial[i] += terms[i];
  };
  const auto span = static_cast<int>(min<int64_t>(dots.span, kMemberBlockElements));
  for_each_member_block<Work>(
      members, numbers, dots.span, [&](const MemberBlock<Work>& block) REDUCE_INLINE_LAMBDA {
        auto terms = dots.products(block);
        block.clear_dropped(terms);
        const bool ends_head = (block.first + block.width) % dots.span == 0;
        Work totals[kMemberBlockElements];
        int found = 0;
        for (int start = 0, count = min(span, block.width); start < block.rows * block.width;
             start += count) {
          int c = 0;
          for (; c + kPartials <= count; c += kPartials) add(terms.element + start + c, kPartials);
          add(terms.element + start + c, count - c);
          if (!ends_head) return;
          totals[found++] = total_in_pairs<kPartials>(partial);
          std::fill_n(partial, kPartials, Work{0});
        }
        store_rounded(dots.result,
                      block.members[0].number * dots.result.columns + block.first / dots.span,
                      totals, found);
      });
}

inline void add_dots(const Members& members, const Dots& dots, RowRange numbers) {
  const auto add = [&]<class Work>(Work /*zero*/) {
    constexpr int kFew = Dots::kLaneColumns;
    (dots.span <= kFew ? add_products<Work, kFew>
                       : add_products<Work, kFew * Dots::kMaxLanes>)(members, dots, numbers);
  };
  return dots.in_float64 ? add(double{}) : add(float{});
}

}  // namespace reduce::cpu::REDUCE_SET
