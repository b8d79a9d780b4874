// Several dependent phases in one launch, for calls whose time is mostly their launches.
//
// A barrier across the grid would need all blocks to run at once. They may never do so: another
// stream's kernel can hold a multiprocessor while it waits for this one, and a stream may have only
// a share of the card. So a block is not tied to a chunk of the work. Each phase has gridDim.x
// chunks, and a free block takes the next ticket. Tickets go by phase, and then by chunk.
//
// A chunk waits for all chunks of earlier phases. Those have lower tickets, so blocks that are
// already running hold them. The lowest unfinished ticket therefore waits for nothing, and the
// kernel ends even if only one block ever runs at a time.
#pragma once

#include <cuda/atomic>

#include "cuda/device/launch.cuh"

namespace reduce::cuda {

// The low half counts the tickets taken and the high half the chunks finished, so that one atomic
// finishes a chunk and takes the next. The counter must be zero when the kernel starts.
using TicketCounter = uint64_t;

// All threads of a block call each method together. Another block may get a chunk's next phase, so
// whatever that phase needs goes through global memory.
class Ticket {
 public:
  REDUCE_DEVICE explicit Ticket(TicketCounter* counter) : counter_(*counter) {
    add_to_counter(kOneTicket);
  }

  // Calls `work(chunk)` for each chunk of this phase that falls to the block. Every block goes
  // through the same phases, in rising order from 0.
  template <class Work>
  REDUCE_DEVICE void run_phase(int phase, const Work& work) {
    const unsigned first = phase * gridDim.x;
#pragma unroll 1
    while (number_ < first + gridDim.x) {
      wait_for(phase);
      work(static_cast<int>(number_ - first));
      add_to_counter(kOneFinished + kOneTicket);
    }
  }

  // Afterwards the block sees all that the first `phases` phases wrote. No chunk finishes before
  // the earlier phases have, so the count of finished chunks tells when they are complete.
  REDUCE_DEVICE void wait_for(int phases) {
    const unsigned needed = phases * gridDim.x;
    if (finished_ >= needed) return;
    while (threadIdx.x == 0 &&
           counter_.load(::cuda::memory_order_acquire) / kOneFinished < needed) {
    }
    __syncthreads();
    finished_ = needed;
  }

 private:
  static constexpr TicketCounter kOneTicket = 1;
  static constexpr TicketCounter kOneFinished = TicketCounter{1} << 32;

  REDUCE_DEVICE void add_to_counter(TicketCounter amount) {
    __shared__ TicketCounter after;
    __syncthreads();
    if (threadIdx.x == 0) after = counter_.fetch_add(amount, ::cuda::memory_order_acq_rel) + amount;
    __syncthreads();
    number_ = static_cast<unsigned>(after % kOneFinished) - 1;
    finished_ = static_cast<unsigned>(after / kOneFinished);
  }

  ::cuda::atomic_ref<TicketCounter, ::cuda::thread_scope_device> counter_;
  unsigned number_ = 0;
  unsigned finished_ = 0;
};

}  // namespace reduce::cuda
