// Runs maps and dot products over the members of a grouping.
#include "cpu/backend.h"
#include "cpu/fixed_count.h"
#include "cpu/members.h"

namespace reduce::cpu {
namespace {

// For the maps that take no blocks. The copies stay in registers across the stores.
template <class Map>
void map_tiles(const Members members, const Map map, RowRange numbers) {
  for_each_member(members, numbers, [&](const Member& member) REDUCE_INLINE_LAMBDA {
    int64_t first = 0;
    if constexpr (std::is_same_v<Map, Store<Transform, double>>) {
      for (; first + 8 <= members.columns; first += 8) map.template apply<8>(member, first);
      for (; first + 3 <= members.columns; first += 3) map.template apply<3>(member, first);
    } else if constexpr (kTakesTiles<Map>) {
      for (; first + 16 <= members.columns; first += 16) map.template apply<16>(member, first);
    }
    for (; first < members.columns; ++first) map.template apply<1>(member, first);
  });
}

// A gather of rows that are packed needs no list of members, and each is one copy.
template <class Word>
void map_tiles(const Members members, const CopyRows<Word> map, RowRange numbers) {
  if (members.form != Form::kIndex || (map.rows.column_stride != 1 && members.columns > 1))
    return map_tiles<CopyRows<Word>>(members, map, numbers);
  const auto* rows = static_cast<const Word*>(map.rows.data);
  const auto copy = [&](const auto* groups, auto columns) {
    Word* copied = static_cast<Word*>(map.result.data) + numbers.begin * columns;
    for (int64_t number = numbers.begin; number < numbers.end; ++number, copied += columns) {
      if (const int64_t group = groups[number]; group >= 0) {
        std::memcpy(copied, rows + group * map.rows.row_stride, columns * sizeof(Word));
      } else {
        std::fill_n(copied, int64_t{columns}, static_cast<Word>(map.fill));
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
template <class Map>
bool repeats_rows(const Members& members, const Map& map) {
  if constexpr (std::is_same_v<decltype(map.formula), Spread>) {
    return members.is_ragged() && !map.formula.weights && !map.formula.ties &&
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
  const int64_t row_bytes = result.columns * size_of(result.kind);
  while (numbers.size() > 0) {
    const int64_t group = group_at(members, numbers.begin);
    const int64_t end =
        group == members.groups ? numbers.end : smaller(numbers.end, members.list[group + 1]);
    store(RowRange{numbers.begin, numbers.begin + 1});
    char* first = static_cast<char*>(result.data) + numbers.begin * row_bytes;
    const int64_t bytes = (end - numbers.begin) * row_bytes;
    for (int64_t done = row_bytes, piece = 0; done < bytes; done += piece) {
      if (piece < kCachedBytes) piece = done;
      std::memcpy(first + done, first, smaller(piece, bytes - done));
    }
    numbers.begin = end;
  }
}

}  // namespace

void CpuBackend::map(const Members& members, const RowMap& map) {
  if (members.columns == 0) return;
  split_members(threads_, members, [&](RowRange numbers) {
    std::visit(
        [&]<class Map>(const Map& own) {
          if constexpr (kTakesBlocks<Map>) {
            const auto store = [&](RowRange some) { loops_.store_formula(members, map, some); };
            repeats_rows(members, own) ? repeat_rows(members, own.result, numbers, store)
                                       : store(numbers);
          } else {
            map_tiles(members, own, numbers);
          }
        },
        map);
  });
}

void CpuBackend::dots(const Members& members, const Dots& dots) {
  split_members(threads_, members,
                [&](RowRange numbers) { loops_.add_dots(members, dots, numbers); });
}

}  // namespace reduce::cpu
