// Finds the arg-extremes of segments whose extremes are already stored. Each group belongs to the
// thread whose part holds the group's first row, so no two threads write the same result.
#include <limits>

#include "cpu/backend.h"
#include "cpu/members.h"

namespace reduce::cpu {
namespace {

// The arg-extreme is the row with the least key among the rows that hold the extreme. `Key` is
// signed, since every instruction set has a vector comparison of signed integers.
template <class Word, class Key>
void find_in_groups(const Job job, RowRange groups) {
  constexpr Key kNoKey = std::numeric_limits<Key>::max();
  const ArgExtremes arg_extremes = job.arg_extremes;
  const HoldsExtreme<Word> holds_extreme(job.values.dtype);
  const int64_t columns = job.columns;
  const auto* values = static_cast<const Word*>(job.values.data);
  const int64_t last_row = job.list[job.groups] - 1;
  std::vector<Key> keys(columns);
  Key* __restrict least = keys.data();
  for (int64_t group = groups.begin; group < groups.end; ++group) {
    const Word* extremes = static_cast<const Word*>(job.only_extreme()) + group * columns;
    std::fill_n(least, columns, kNoKey);
    for (auto [row, end] = job.rows_of(group); row < end; ++row) {
      prefetch_gathered_row(job, values, min(row + kLaterRows, last_row));
      const int64_t source = job.values.gather[row];
      const auto key = static_cast<Key>(arg_extremes.key_of(source, job.unsorted(row)));
      const Word* row_values = values + source * job.values.row_stride;
      const auto compare = [&](auto stride) REDUCE_INLINE_LAMBDA {
        for (int64_t c = 0; c < columns; ++c)
          least[c] = holds_extreme(row_values[c * stride], extremes[c]) & (key < least[c])
                         ? key
                         : least[c];
      };
      job.values.column_stride == 1 ? compare(1) : compare(job.values.column_stride);
    }
    uint64_t* sources = arg_extremes.sources + group * columns;
    for (int64_t c = 0; c < columns; ++c)
      sources[c] = least[c] == kNoKey ? arg_extremes.fill : least[c] >> arg_extremes.shift;
    for (int64_t c = 0; arg_extremes.bits != nullptr && c < columns; ++c) {
      if (least[c] == kNoKey) continue;
      arg_extremes.bits[arg_extremes.number_of(least[c]) * tie_bytes(columns) + c / kTiesPerByte] |=
          1U << c % kTiesPerByte;
    }
  }
}

}  // namespace

void CpuBackend::find_arg_extremes(const Job& job) {
  const RowRange rows{job.list[0], job.list[job.groups]};
  const int64_t parts = threads_.useful_for(rows.size() + job.groups, job.columns);
  const auto first_group = [&](int64_t part) {
    if (part == parts) return job.groups;
    return min(group_at(job, rows.begin + rows.size() / parts * part - 1) + 1, job.groups);
  };
  threads_.run(parts, [&](int64_t part) {
    with_word_type(job.values.dtype, [&]<class Word>(Word /*zero*/) {
      const bool has_short_keys = job.arg_extremes.shift == 0 && job.source_rows() < INT32_MAX;
      (has_short_keys
           ? find_in_groups<Word, int32_t>
           : find_in_groups<Word, int64_t>)(job, {first_group(part), first_group(part + 1)});
    });
  });
}

}  // namespace reduce::cpu
