// Groups rows by index, then reduces them as segments.
#include "cpu/backend.h"
#include "cpu/counting_sort.h"

namespace reduce::cpu {

void CpuBackend::scatter(const Job& job, IndexArray index) {
  with_row_number_type(job.rows, [&]<class Row>(Row /*zero*/) {
    const auto order = scratch_array<Row>(job.rows);
    const std::vector<Row> offsets = index.visit([&](const auto* groups) {
      return counting_sort<Row>(
          threads_, job.rows, job.groups, [groups](int64_t row) { return groups[row]; },
          [places = order.get()](int64_t row, Row place) {
            places[place] = static_cast<Row>(row);
          });
    });
    reduce(job.grouped_by(offsets.data(), order.get(), offsets.back()));
  });
}

}  // namespace reduce::cpu
