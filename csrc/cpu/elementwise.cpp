// Runs maps and dot products over the members of a grouping.
#include "cpu/backend.h"
#include "cpu/fixed_count.h"
#include "cpu/members.h"

namespace reduce::cpu {
namespace {

// For the maps that take no blocks. The copies stay in registers across the stores.
template <class Op>
void apply_to_tiles(const Members members, const Op op, RowRange numbers) {
  for_each_member(members, numbers, [&](const Member& member) REDUCE_INLINE_LAMBDA {
    int64_t first = 0;
    if constexpr (std::is_same_v<Op, Store<Transform, double>>) {
      for (; first + 8 <= members.columns; first += 8) op.template apply<8>(member, first);
      for (; first + 3 <= members.columns; first += 3) op.template apply<3>(member, first);
    } else if constexpr (kTakesTiles<Op>) {
      for (; first + 16 <= members.columns; first += 16) op.template apply<16>(member, first);
    }
    for (; first < members.columns; ++first) op.template apply<1>(member, first);
  });
}

// A gather of rows that are packed needs no list of members, and each is one copy.
template <class Word>
void apply_to_tiles(const Members members, const CopyRows<Word> op, RowRange numbers) {
  if (members.layout != GroupLayout::kIndex || (op.rows.column_stride != 1 && members.columns > 1))
    return apply_to_tiles<CopyRows<Word>>(members, op, numbers);
  const auto* rows = static_cast<const Word*>(op.rows.data);
  const auto copy = [&](const auto* groups, auto columns) {
    Word* copied = static_cast<Word*>(op.result.data) + numbers.begin * columns;
    for (int64_t number = numbers.begin; number < numbers.end; ++number, copied += columns) {
      if (const int64_t group = groups[number]; group >= 0) {
        std::memcpy(copied, rows + group * op.rows.row_stride, columns * sizeof(Word));
      } else {
        std::fill_n(copied, int64_t{columns}, static_cast<Word>(op.fill));
      }
    }
  };
  members.list.visit([&](const auto* groups) {
    with_fixed_count(members.columns, [&](auto columns) { copy(groups, columns); });
  });
}

// From here on, a segment is quicker to copy than to work out.
constexpr int64_t kRepeatedRows = 32;

// Whether all members of a segment get the same row, and segments are long.
template <class Op>
bool repeats_rows(const Members& members, const Op& op) {
  if constexpr (std::is_same_v<decltype(op.formula), Spread>) {
    return members.is_ragged() && !op.formula.weights && !op.formula.ties &&
           members.rows / kRepeatedRows >= members.groups;
  }
  return false;
}

// Has `store(numbers)` work out the first row of each segment, and doubles it until the rest is
// full.
template <class StoreRows>
void repeat_rows(const Members& members, const Destination& result, RowRange numbers,
                 const StoreRows& store) {
  constexpr int64_t kCachedBytes = 16 << 10;
  const int64_t row_bytes = result.columns * size_of(result.dtype);
  while (numbers.size() > 0) {
    const int64_t group = group_at(members, numbers.begin);
    const int64_t end =
        group == members.groups ? numbers.end : min(numbers.end, members.list[group + 1]);
    store(RowRange{numbers.begin, numbers.begin + 1});
    char* first = static_cast<char*>(result.data) + numbers.begin * row_bytes;
    const int64_t bytes = (end - numbers.begin) * row_bytes;
    for (int64_t done = row_bytes, piece = 0; done < bytes; done += piece) {
      if (piece < kCachedBytes) piece = done;
      std::memcpy(first + done, first, min(piece, bytes - done));
    }
    numbers.begin = end;
  }
}

}  // namespace

void CpuBackend::elementwise(const Members& members, const ElementwiseOp& op) {
  if (members.columns == 0) return;
  split_members(threads_, members, [&](RowRange numbers) {
    std::visit(
        [&]<class Op>(const Op& own) {
          if constexpr (kTakesBlocks<Op>) {
            const auto store = [&](RowRange some) { loops_.store_formula(members, op, some); };
            repeats_rows(members, own) ? repeat_rows(members, own.result, numbers, store)
                                       : store(numbers);
          } else {
            apply_to_tiles(members, own, numbers);
          }
        },
        op);
  });
}

void CpuBackend::dots(const Members& members, const Dots& dots) {
  split_members(threads_, members,
                [&](RowRange numbers) { loops_.add_dots(members, dots, numbers); });
}

}  // namespace reduce::cpu
