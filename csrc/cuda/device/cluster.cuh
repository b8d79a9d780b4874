// The merge across the blocks of a cluster, which needs Hopper or newer.
#pragma once

#include "cuda/accumulate/interval.cuh"
#include "cuda/device/thread_group.cuh"

namespace reduce::cuda {

#if __CUDA_ARCH__ >= 900

// Each warp of the cluster sends its sum to the mailbox in the first block's shared memory. The
// barrier counts the bytes that arrive, so a sender need not wait for them, and its block may end.
class Mailbox {
 public:
  using Policy = SegmentedPolicy::Cluster;

  static REDUCE_DEVICE Mailbox& of_block() {
    __shared__ __align__(16) char storage[sizeof(Mailbox)];
    return *reinterpret_cast<Mailbox*>(storage);
  }

  // All threads of the cluster call this first, and send() once they have their sums.
  REDUCE_DEVICE void open() {
    if (thread_in_block() == 0) {
      asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
                       address_of(&barrier_))
                   : "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }

  REDUCE_DEVICE void send(Interval<double> sum) {
    ThreadGroup{kWarpLog2}.merge(sum);
    asm volatile("barrier.cluster.wait;" ::: "memory");
    if (lane_in_warp() != 0) return;
    const unsigned warp = ((blockIdx.y << Policy::kThreadsLog2) + threadIdx.x) / kWarp;
    const auto words = std::bit_cast<uint4>(sum);
    asm volatile(
        "{ .reg .b32 place, barrier_place;"
        "mapa.shared::cluster.u32 place, %0, 0;"
        "mapa.shared::cluster.u32 barrier_place, %1, 0;"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
        " [place], {%2, %3, %4, %5}, [barrier_place]; }" ::"r"(address_of(sums_ + warp)),
        "r"(address_of(&barrier_)), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
        : "memory");
  }

  // The first warp of the first block calls this, and gets the cluster's sum.
  REDUCE_DEVICE Interval<double> receive() {
    wait_for_all();
    Interval<double> sum = sums_[lane_in_warp()];
#pragma unroll
    for (int k = kWarp; k < kWarps; k += kWarp) sum.merge(sums_[k + lane_in_warp()]);
    ThreadGroup{kWarpLog2}.merge(sum);
    return sum;
  }

 private:
  static constexpr int kWarps = (Policy::kBlocks << Policy::kThreadsLog2) / kWarp;

  // Bytes may arrive before they are expected, since the barrier also waits for this one arrival.
  REDUCE_DEVICE void wait_for_all() {
    if (thread_in_block() == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address_of(&barrier_)),
                   "n"(sizeof(sums_))
                   : "memory");
    }
    __syncwarp();
    asm volatile(
        "{ .reg .pred done;"
        "again: mbarrier.try_wait.parity.acquire.cluster.shared.b64 done, [%0], 0;"
        "@!done bra again; }" ::"r"(address_of(&barrier_))
        : "memory");
  }

  static REDUCE_DEVICE unsigned address_of(const void* shared) {
    return static_cast<unsigned>(__cvta_generic_to_shared(shared));
  }

  alignas(16) Interval<double> sums_[kWarps];
  uint64_t barrier_;
};

#endif

}  // namespace reduce::cuda
