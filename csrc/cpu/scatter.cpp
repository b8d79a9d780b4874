// Groups rows by index, then reduces them as segments.
#include "cpu/backend.h"
#include "cpu/counting_sort.h"

namespace reduce::cpu {
namespace {

// A batch vector is sorted already, so its groups need no order. False if `index` is not sorted.
template <class Index>
bool find_offsets(const Threads& threads, const Job& job, const Index* index,
                  std::vector<int64_t>& offsets) {
  std::atomic<bool> sorted{true};
  const int64_t parts = threads.useful_for(job.rows);
  threads.split(job.rows, parts, [&](int64_t /*part*/, int64_t begin, int64_t end) {
    if (!std::is_sorted(index + larger<int64_t>(begin - 1, 0), index + end)) sorted = false;
  });
  if (!sorted) return false;

  offsets.resize(job.groups + 1);
  threads.split(job.groups + 1, parts, [&](int64_t /*part*/, int64_t begin, int64_t end) {
    int64_t row = std::lower_bound(index, index + job.rows, begin) - index;
    for (int64_t group = begin; group < end; ++group) {
      while (row < job.rows && index[row] < group) ++row;
      offsets[group] = row;
    }
  });
  return true;
}

}  // namespace

void CpuBackend::scatter(const Job& job, IndexArray index) {
  index.visit([&](const auto* groups) {
    if (std::vector<int64_t> offsets; find_offsets(threads_, job, groups, offsets)) {
      Job segments = job;
      segments.offsets = {offsets.data()};
      return reduce(segments);
    }
    with_row_number_type(job.rows, [&]<class Row>(Row /*zero*/) {
      const auto order = scratch_array<Row>(job.rows);
      Row* places = order.get();
      const std::vector<Row> offsets = counting_sort<Row>(
          threads_, job.rows, job.groups, [groups](int64_t row) { return groups[row]; },
          [places](Row place) { __builtin_prefetch(places + place); },
          [places](int64_t row, Row place) { places[place] = static_cast<Row>(row); });
      reduce(job.grouped_by(offsets.data(), places, offsets.back()));
    });
  });
}

}  // namespace reduce::cpu
