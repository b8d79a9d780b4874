// Chooses how to reduce by an index: in group tables, or as segments, for all groups or only for
// those that have rows.
#include "cpu/backend.h"
#include "cpu/group.h"
#include "cpu/table_reductions.h"

namespace reduce::cpu {
namespace {

// Renumbering the groups that have rows costs less than reducing the empty ones if, for each row,
// there are over this many groups and over this many bytes of results. Under kMinSparseResults
// results, its set-up costs more.
constexpr int64_t kSparseGroups = 2;
constexpr int64_t kSparseBytes = 16;
constexpr int64_t kMinSparseResults = 1024;
// A job that cannot use runs reduces its segments one by one. The set-up for each segment is repaid
// only if they average this many rows.
constexpr int64_t kMinLoneSegmentRows = 64;

bool has_mostly_empty_groups(const Job& job) {
  const int64_t results = job.groups * job.columns;
  return job.term == TermKind::kValue && results >= kMinSparseResults &&
         job.groups / kSparseGroups > job.rows &&
         results * size_of(job.result_dtype) / kSparseBytes > job.rows;
}

// Whether segments beat the tables if they need no sort.
bool prefers_segments(const Job& job) {
  return takes_every_value(job) || sums_gathered_products(job) ||
         job.rows / kMinLoneSegmentRows >= job.groups;
}

}  // namespace

void CpuBackend::run_by_index(const Job& job, Callback<const Job&> reduce_segments) {
  if (has_mostly_empty_groups(job)) {
    return GroupSubset::occupied(job).reduce_by(
        [&](const Job& occupied) { run_by_index(occupied, reduce_segments); }, threads_, job,
        GroupSubset::Others::kEmpty);
  }
  const auto reduce_sorted = [&](const Job& any) { with_segments(threads_, any, reduce_segments); };
  if (!fits_group_tables(job)) return reduce_sorted(job);
  if (prefers_segments(job) && try_with_sorted_index(threads_, job, reduce_segments)) return;
  const GroupSubset undecided = reduce_in_group_tables(threads_, loops_, job);
  if (!undecided.is_empty())
    undecided.reduce_by(reduce_sorted, threads_, job, GroupSubset::Others::kKept);
  if (job.ties) mark_ties(job);
  if (job.arg_extremes) find_arg_extremes(job);
}

}  // namespace reduce::cpu
