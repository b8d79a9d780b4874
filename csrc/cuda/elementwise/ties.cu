// Marks and counts the values that tie with their group's extreme, in groups of any length. A
// thread's tile is the columns of one byte of ties.
#include "cuda/load/member_tiles.cuh"

namespace reduce::cuda {
namespace {

REDUCE_DEVICE void add_count(const Ties& ties, int64_t place, int count) {
  if (ties.count_dtype == DType::kInt32) {
    atomic_add(static_cast<int32_t*>(ties.counts) + place, count);
  } else {
    atomic_add(static_cast<int64_t*>(ties.counts) + place, int64_t{count});
  }
}

// Where all rows of a long group tie, as after a ReLU, atomics would queue on its counts. So a
// block counts its first few groups in shared memory. If groups are long, its chunk has no others.
template <class T>
__global__ void __launch_bounds__(kSimpleThreads)
    mark_and_count(const __grid_constant__ MemberTiles tiles, const __grid_constant__ Job job) {
  __shared__ int counts[ElementwisePolicy::kSharedTieCounts];
  if (!tiles.find_groups()) return;
  const int64_t first_column = tiles.first_tile() * kTiesPerByte;
  const auto width =
      static_cast<int>(min<int64_t>(tiles.across.value * kTiesPerByte, job.columns - first_column));
  const int shared_groups = ElementwisePolicy::kSharedTieCounts / width;
  int64_t lowest = 0;
  if (job.layout == GroupLayout::kPadded) lowest = tiles.first_number() / job.rows;
  if (job.is_ragged())
    lowest =
        tiles.group_of(0) >= 0 ? tiles.group_of(0) : group_at_by_warp(job, tiles.first_number());
  for (int k = thread_in_block(); k < ElementwisePolicy::kSharedTieCounts; k += kSimpleThreads)
    counts[k] = 0;
  __syncthreads();

  tiles.for_each([&](const Member& member, int64_t tile, bool /*is_present*/) {
    if (!member.is_kept()) return;
    const int64_t column = tile * kTiesPerByte;
    const int64_t place = member.group * job.columns + column;
    // One row in flight would leave the thread waiting for memory.
    const int64_t later = member.row + 2 * tiles.down;
    if (!job.values.gather && later < job.rows) {
      prefetch(static_cast<const T*>(job.values.data) + job.values.offset_of(member.group, later) +
               column * job.values.column_stride);
    }
    unsigned bits = matches_in_tile<T>(job, member, tile, [](T value, T extreme) {
      return is_tie(as_real(value), as_real(extreme));
    });
    job.ties.bits[job.unsorted(member.number) * tiles.per_row + tile] = static_cast<uint8_t>(bits);
    const auto shared_group = static_cast<uint64_t>(member.group - lowest);
    while (bits != 0) {
      const int i = pop_lane(bits);
      if (shared_group < shared_groups) {
        atomicAdd(counts + shared_group * width + (column - first_column) + i, 1);
      } else if (job.layout == GroupLayout::kIndex) {
        // Any group of an index may be a long one, so the lanes that share a count add together.
        const unsigned peers = __match_any_sync(__activemask(), place + i);
        if (lane_in_warp() == __ffs(static_cast<int>(peers)) - 1)
          add_count(job.ties, place + i, __popc(peers));
      } else {
        add_count(job.ties, place + i, 1);
      }
    }
  });
  __syncthreads();
  for (int k = thread_in_block(); k < ElementwisePolicy::kSharedTieCounts; k += kSimpleThreads) {
    if (counts[k] != 0)
      add_count(job.ties, (lowest + k / width) * job.columns + first_column + k % width, counts[k]);
  }
}

}  // namespace

void mark_other_ties(Context& context, const Job& job, int64_t marked_rows) {
  if (!job.has_results() || job.rows <= marked_rows) return;
  if (marked_rows < 0)
    clear(context, job.ties.counts, job.groups * job.columns * size_of(job.ties.count_dtype));
  auto tiles = MemberTiles::of(context, {job, job.values.gather}, tie_bytes(job.columns));
  tiles.skipped_rows = marked_rows;
  with_float_type(job.values.dtype, [&]<class T>(T /*zero*/) {
    launch(context, mark_and_count<T>, tiles.shape(), tiles, job);
  });
}

}  // namespace reduce::cuda
