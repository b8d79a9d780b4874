// Finds the arg-extremes of groups of any length. A thread's tile is the columns of one byte of
// ties. The first kernel leaves the least keys in `sources`, and the second turns them into rows.
#include "cuda/elementwise/arg_extremes.cuh"
#include "cuda/load/member_tiles.cuh"

namespace reduce::cuda {
namespace {

template <class Word>
__global__ void __launch_bounds__(kSimpleThreads)
    find_least_keys(const __grid_constant__ MemberTiles tiles, const __grid_constant__ Job job) {
  if (!tiles.find_groups()) return;
  const HoldsExtreme<Word> holds_extreme(job.values.dtype);
  tiles.for_each([&](const Member& member, int64_t tile, bool /*is_present*/) {
    if (!member.is_kept()) return;
    const int64_t place = member.group * job.columns + tile * kTiesPerByte;
    unsigned holders = matches_in_tile<Word>(job, member, tile, holds_extreme);
    // Where many rows hold the extreme, their atomics would queue on one word, and reading it first
    // spares most of them. A single holder in a whole tile suggests that such rows are few.
    const bool may_queue = job.columns < kTiesPerByte || (holders & (holders - 1)) != 0;
    const uint64_t key = job.arg_extremes.key_of(member.source, job.unsorted(member.number));
    while (holders != 0) {
      auto* least = reinterpret_cast<unsigned long long*>(job.arg_extremes.sources) + place;
      least += pop_lane(holders);
      if (!may_queue || key < __ldcg(least)) atomicMin(least, key);
    }
  });
}

__global__ void unpack_keys(const __grid_constant__ Job job, int64_t skipped_rows) {
  const int64_t tiles_per_row = tie_bytes(job.columns);
  const int64_t group = thread_in_grid() / tiles_per_row;
  const int64_t tile = thread_in_grid() % tiles_per_row;
  if (group >= job.groups || (skipped_rows >= 0 && job.rows_of(group).size() <= skipped_rows))
    return;
  uint64_t* sources = job.arg_extremes.sources + group * job.columns + tile * kTiesPerByte;
  const int64_t width = job.columns - tile * kTiesPerByte;
  uint64_t keys[kTiesPerByte];
#pragma unroll
  for (int k = 0; k < kTiesPerByte; ++k) keys[k] = k < width ? sources[k] : ArgExtremes::kNone;
  mark_arg_extremes(job.arg_extremes, tiles_per_row, tile, keys);
#pragma unroll
  for (int k = 0; k < kTiesPerByte; ++k) {
    const uint64_t source = job.arg_extremes.source_of(keys[k]);
    if (k < width && source != keys[k]) sources[k] = source;
  }
}

}  // namespace

void find_other_arg_extremes(Context& context, const Job& job, int64_t marked_rows) {
  if (!job.has_results() || job.rows <= marked_rows) return;
  if (marked_rows < 0) {
    check(cudaMemsetAsync(job.arg_extremes.sources, 0xff,
                          job.groups * job.columns * sizeof(uint64_t), context.stream()));
  }
  auto tiles = MemberTiles::of(context, {job, job.values.gather}, tie_bytes(job.columns));
  tiles.skipped_rows = marked_rows;
  with_word_type(job.values.dtype, [&]<class Word>(Word /*zero*/) {
    launch(context, find_least_keys<Word>, tiles.shape(), tiles, job);
  });
  const bool fills = marked_rows < 0 && job.arg_extremes.fill != ArgExtremes::kNone;
  if (job.arg_extremes.bits != nullptr || job.arg_extremes.shift != 0 || fills)
    launch(context, unpack_keys, one_thread_each(job.groups * tiles.per_row), job, marked_rows);
}

}  // namespace reduce::cuda
