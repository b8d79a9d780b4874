// Sums by an index in a table for each thread. The sums are first rounded down. If any addition
// rounded, they are made again rounded up, which gives an interval for the rounding test.
#include "cpu/group_tables.h"

#include <optional>

#include "cpu/counting_sort.h"

namespace reduce::cpu {
namespace {

// With more columns, the tables would take more than a few words for each row of the job.
constexpr int64_t kMaxTableColumns = 4;
// Clearing a larger table, and missing the cache in it, costs more than sorting the rows.
constexpr int64_t kMaxTableCells = 1 << 20;

// One table for each part of the rows. For each group, a table holds the float64 sum of each
// column, rounded in the given direction, and then the number of rows.
class GroupTables {
 public:
  GroupTables(const Threads& threads, const Job& job, Direction direction)
      : job_(job),
        parts_(parts_with_tables(threads.useful_for(job.rows, job.columns), job.rows, job.groups)),
        // The tables lie a cache line apart, so that no two threads write to the same cache line.
        pitch_(job.groups * (job.columns + 1) + 8),
        cells_(scratch_array<double>(parts_ * pitch_)) {
    threads.split(job.rows, parts_, [&](int64_t part, int64_t begin, int64_t end) {
      double* table = cells_.get() + part * pitch_;
      std::fill_n(table, pitch_, 0);
      if (!is_exact(direction, table, [&] { add({begin, end}, table); })) are_exact_ = false;
    });
  }

  bool are_exact() const { return are_exact_; }

  // Adds up the tables' entries for the groups of `run`, into `totals`. Returns true if no addition
  // has rounded, either here or in filling the tables.
  bool merge(const GroupRun& run, Direction direction, RunTotals<double>& totals) const {
    totals.end = run.end;
    totals.used = static_cast<int>((run.end - run.first) * run.columns);
    std::fill_n(totals.lanes.field[0], totals.used, 0);
    std::fill_n(totals.counts, totals.used, 0);
    const bool exact = is_exact(direction, &totals, [&] {
      with_columns([&, used = totals.used](auto columns) {
        for (int64_t part = 0; part < parts_; ++part) {
          const double* cell = cells_.get() + part * pitch_ + run.first * (columns + 1);
          for (int lane = 0; lane < used; lane += columns, cell += columns + 1) {
            for (int c = 0; c < columns; ++c) {
              totals.lanes.field[0][lane + c] += cell[c];
              totals.counts[lane + c] += static_cast<int>(cell[columns]);
            }
          }
        }
      });
    });
    return exact && are_exact_;
  }

 private:
  template <class Function>
  void with_columns(const Function& function) const {
    static_assert(kMaxTableColumns == 4);
    if (job_.columns == 1) return function(std::integral_constant<int, 1>{});
    if (job_.columns == 2) return function(std::integral_constant<int, 2>{});
    if (job_.columns == 3) return function(std::integral_constant<int, 3>{});
    function(std::integral_constant<int, 4>{});
  }

  void add(RowRange rows, double* table) const {
    with_narrow_type(job_.values.dtype, [&]<class T>(T /*zero*/) {
      job_.list.visit([&](const auto* index) {
        with_columns([=, values = job_.values](auto columns) {
          for (int64_t row = rows.begin; row < rows.end; ++row) {
            if (index[row] < 0) continue;
            const T* row_values =
                static_cast<const T*>(values.data) + values.gather[row] * values.row_stride;
            double* cell = table + int64_t{index[row]} * (columns + 1);
            for (int c = 0; c < columns; ++c)
              cell[c] += as_double(row_values[c * values.column_stride]);
            cell[columns] += 1;
          }
        });
      });
    });
  }

  const Job& job_;
  int64_t parts_;
  int64_t pitch_;
  std::unique_ptr<double[]> cells_;
  std::atomic<bool> are_exact_{true};
};

}  // namespace

bool try_group_tables(const Threads& threads, const Loops& loops, const Job& job) {
  if (job.combine != Combine::kExactSum || job.columns > kMaxTableColumns ||
      job.groups > kMaxTableCells / (job.columns + 1) || job.rows > kMaxIntervalRows ||
      !takes_intervals(job))
    return false;
  const GroupTables lows(threads, job, Direction::kDown);
  std::optional<GroupTables> highs;
  if (!lows.are_exact()) highs.emplace(threads, job, Direction::kUp);

  const auto columns = static_cast<int>(job.columns);
  std::atomic<bool> decided{true};
  const auto store = [&](int64_t /*part*/, int64_t first, int64_t end) {
    RunTotals<double> totals;
    for (; first < end && decided; first = totals.end) {
      const GroupRun run{first, min(end, first + kMaxLanes / columns), job.rows, 0, columns};
      if (lows.merge(run, Direction::kDown, totals)) {
        loops.store_exact_sums(job, run, totals);
        continue;
      }
      totals.keep_lows();
      (highs ? *highs : lows).merge(run, Direction::kUp, totals);
      if (loops.store_intervals(job, run, totals).any()) decided = false;
    }
  };
  threads.split(job.groups, threads.useful_for(job.groups, columns), store);
  return decided;
}

}  // namespace reduce::cpu
