// The scope of a meeting, in which the fixed-point route needs no second launch and no scratch.
// Each output has a meeting: one superaccumulator to which all blocks add. The last block rounds
// them.
//
// Meetings must start as zeros, and a memset would cost the host as much as the launch that is
// saved. So each stream keeps memory for the meetings of one call, and the last block leaves that
// memory zeroed. Only ordinary launches use it, which one stream runs one after another. A captured
// launch must not use it, since graphs may be replayed on any stream, and side by side.
#pragma once

#include <cuda/atomic>

#include "cuda/fixed_point/store_merged.cuh"

namespace reduce::cuda {

struct MeetingMemory {
  unsigned long long words[MeetingPolicy::kWords];
  alignas(128) unsigned arrivals;
};

static __device__ MeetingMemory stream_meetings[MeetingPolicy::kStreams];

// The meetings of one call, as words_to_meet() counts them. Each has room for the two
// superaccumulators that store_exact() needs. The first word of the second one holds the count of
// rows.
template <class Term>
class Meeting {
 public:
  static constexpr int kWords = layout_for<Term>().words();
  static constexpr int kPitch = kExactWorkSums * kWords;

  REDUCE_DEVICE explicit Meeting(int number) : memory_(stream_meetings[number]) {}

  REDUCE_DEVICE void add(int64_t output, int word, int64_t total) const {
    if (total != 0) atomicAdd(memory_.words + output * kPitch + word, total);
  }

  // Every thread of the grid calls this after its additions. The dynamic shared memory must have
  // room for the meeting's words.
  REDUCE_DEVICE void leave(const Job& job) const {
    ::cuda::atomic_ref<unsigned, ::cuda::thread_scope_device> arrivals(memory_.arrivals);
    __syncthreads();
    const bool is_last =
        threadIdx.x == 0 && arrivals.fetch_add(1, ::cuda::memory_order_acq_rel) + 1 ==
                                gridDim.x * gridDim.y * gridDim.z;
    if (__syncthreads_or(is_last) != 0) store_and_clear(job, memory_);
  }

 private:
  static __device__ __noinline__ void store_and_clear(const Job& job, MeetingMemory& memory) {
    const auto outputs = static_cast<int>(job.groups * job.columns);
    auto* words = dynamic_shared<int64_t>();
    for (int k = thread_in_block(); k < outputs * kPitch; k += FixedPointPolicy::kThreads) {
      words[k] = static_cast<int64_t>(__ldcg(memory.words + k));
      memory.words[k] = 0;
    }
    if (threadIdx.x == 0) memory.arrivals = 0;
    __syncthreads();
    static_assert(MeetingPolicy::kWords / kPitch <= FixedPointPolicy::kThreads);
    if (thread_in_block() >= outputs) return;
    words += thread_in_block() * kPitch;
    UsedWords used;
    if constexpr (sizeof(Term) == 8) {
#pragma unroll 8
      for (int k = 0; k < kWords; ++k) {
        if (words[k] != 0) used = {min(used.first, k), max(used.last, k)};
      }
    }
    const auto columns = static_cast<int>(job.columns);
    const Target target{thread_in_block() / columns, thread_in_block() % columns, words[kWords]};
    store_merged</*kExtremes=*/false>(job, target, words, sizeof(Term) == 4, used);
  }

  MeetingMemory& memory_;
};

}  // namespace reduce::cuda
