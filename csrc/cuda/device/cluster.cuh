// The merge across the blocks of a cluster, which needs Hopper or newer.
#pragma once

#include "cuda/accumulate/interval.cuh"
#include "cuda/device/thread_group.cuh"

namespace reduce::cuda {

// Each warp of the cluster sends its sum to the first block's dynamic shared memory. A barrier in
// that block counts the bytes that arrive, so a sender need not wait, and its own block may end.
struct Mailbox {
  using Policy = SegmentedPolicy::Cluster;
  static constexpr int kWarps = (Policy::kBlocks << Policy::kThreadsLog2) / kWarp;
  static constexpr size_t kSharedBytes = kWarps * sizeof(Interval<double>);

#if __CUDA_ARCH__ >= 900
  // All threads of the cluster call this first, and send() once they have their sums.
  static REDUCE_DEVICE void open() {
    if (thread_in_block() == 0) {
      asm volatile(
          "mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(barrier())
          : "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }

  static REDUCE_DEVICE void send(Interval<double> sum) {
    ThreadGroup{kWarpLog2}.merge(sum);
    asm volatile("barrier.cluster.wait;" ::: "memory");
    if (lane_in_warp() != 0) return;
    const unsigned warp = ((blockIdx.y << Policy::kThreadsLog2) + threadIdx.x) / kWarp;
    const auto place = static_cast<unsigned>(__cvta_generic_to_shared(sums() + warp));
    const auto words = std::bit_cast<uint4>(sum);
    asm volatile(
        "{ .reg .b32 place, barrier_place;"
        "mapa.shared::cluster.u32 place, %0, 0;"
        "mapa.shared::cluster.u32 barrier_place, %1, 0;"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
        " [place], {%2, %3, %4, %5}, [barrier_place]; }" ::"r"(place),
        "r"(barrier()), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
        : "memory");
  }

  // The first warp of the first block calls this, and gets the cluster's sum. Bytes may safely
  // arrive before expect_tx announces them, since the barrier also waits for thread 0 to arrive.
  static REDUCE_DEVICE Interval<double> receive() {
    if (thread_in_block() == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier()),
                   "n"(kSharedBytes)
                   : "memory");
    }
    __syncwarp();
    asm volatile(
        "{ .reg .pred done;"
        "again: mbarrier.try_wait.parity.acquire.cluster.shared.b64 done, [%0], 0;"
        "@!done bra again; }" ::"r"(barrier())
        : "memory");
    Interval<double> sum = sums()[lane_in_warp()];
#pragma unroll
    for (int k = kWarp; k < kWarps; k += kWarp) sum.merge(sums()[k + lane_in_warp()]);
    ThreadGroup{kWarpLog2}.merge(sum);
    return sum;
  }

 private:
  static REDUCE_DEVICE Interval<double>* sums() { return dynamic_shared<Interval<double>>(); }

  static REDUCE_DEVICE unsigned barrier() {
    __shared__ uint64_t state;
    return static_cast<unsigned>(__cvta_generic_to_shared(&state));
  }
#endif
};

}  // namespace reduce::cuda
