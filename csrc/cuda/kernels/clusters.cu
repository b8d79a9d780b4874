// A few strided narrow groups that one multiprocessor is slow over, yet so short that a second
// launch would be much of their time. A cluster of blocks takes one column of one group. Its warps
// interval a strip each, and send that to the first block.
#include "cuda/kernels/team_layout.cuh"

namespace reduce::cuda {
namespace {

constexpr int kWarps = kClusterBlocks * kClusterThreads / kWarp;

#if __CUDA_ARCH__ >= 900
// Lies in the shared memory of each block, but only the first block's is used. Its barrier counts
// the bytes that arrive, so a sender need not wait for them.
template <class Sum>
struct Mailbox {
  alignas(16) Sum sums[kWarps];
  uint64_t barrier;

  // The whole cluster calls these two in turn, before anyone sends.
  __device__ __forceinline__ void start_opening() {
    if (thread_in_block() == 0) {
      asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
                       address_of(&barrier))
                   : "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }

  __device__ __forceinline__ void finish_opening() {
    asm volatile("barrier.cluster.wait;" ::: "memory");
  }

  __device__ __forceinline__ void send(int warp, const Sum& sum) {
    const auto words = std::bit_cast<uint4>(sum);
    asm volatile(
        "{ .reg .b32 place, barrier_place;"
        "mapa.shared::cluster.u32 place, %0, 0;"
        "mapa.shared::cluster.u32 barrier_place, %1, 0;"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
        " [place], {%2, %3, %4, %5}, [barrier_place]; }" ::"r"(address_of(sums + warp)),
        "r"(address_of(&barrier)), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
        : "memory");
  }

  // Bytes may come before they are expected, as the barrier also waits for this one arrival.
  __device__ __forceinline__ void wait_for_all() {
    if (thread_in_block() == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address_of(&barrier)),
                   "n"(sizeof(sums))
                   : "memory");
    }
    __syncwarp();
    asm volatile(
        "{ .reg .pred done;"
        "again: mbarrier.try_wait.parity.acquire.cluster.shared.b64 done, [%0], 0;"
        "@!done bra again; }" ::"r"(address_of(&barrier))
        : "memory");
  }

  static __device__ __forceinline__ unsigned address_of(const void* shared) {
    return static_cast<unsigned>(__cvta_generic_to_shared(shared));
  }
};
#endif

template <class T>
__device__ __noinline__ void redo(const Job& job, Unit unit, int rows) {
  reduce_by_warp<ValueReader<T, 1>, Combine::kExactSum>(job, unit, {0, rows});
}

// blockIdx.x is the item, which is one column of one group.
template <class T, class Sum>
__global__ void __launch_bounds__(kClusterThreads)
    sum_in_cluster(const __grid_constant__ StridedView view, FastDivisor<int> columns,
                   int strip_rows, const __grid_constant__ Job job) {
#if __CUDA_ARCH__ >= 900
  __shared__ __align__(16) char storage[sizeof(Mailbox<Sum>)];
  auto& mailbox = *reinterpret_cast<Mailbox<Sum>*>(storage);
  mailbox.start_opening();
  const auto item = static_cast<int>(blockIdx.x);
  const Unit unit{columns.quotient(item), columns.remainder(item), false};
  const auto rows = static_cast<int>(checked_rows(view, unit.group).end);
  const auto warp = static_cast<int>(blockIdx.y * kClusterThreads + threadIdx.x) / kWarp;
  Team<StridedReader<T, 1>, Combine::kExactSum, Sum> team;
  team.reduce({view, static_cast<int>(unit.group), static_cast<int>(unit.number)},
              {warp * strip_rows, min(rows, (warp + 1) * strip_rows)}, kWarp);
  mailbox.finish_opening();
  if (lane_in_warp() == 0) mailbox.send(warp, team.totals()[0]);
  // The others may end: they send from registers, and this warp keeps its block until all arrive.
  if (warp != 0) return;

  mailbox.wait_for_all();
  Sum total[1] = {mailbox.sums[lane_in_warp()]};
#pragma unroll
  for (int k = kWarp; k < kWarps; k += kWarp) total[0].merge(mailbox.sums[k + lane_in_warp()]);
  merge_in_warp(kWarp, total[0]);
  const bool undecided =
      lane_in_warp() == 0 && store_totals<T>(view.outputs, item, rows, total) != 0;
  if (__any_sync(kWholeWarp, undecided)) redo<T>(job, unit, rows);
#endif
}

// It is never launched. Its threads alone decide how many of its blocks a multiprocessor holds.
__global__ void __launch_bounds__(kMaxTeam, 1) occupancy_probe() {}

}  // namespace

// The driver counts the clusters that could run at once, and this turns their blocks into
// multiprocessors. It answers in a quarter of a microsecond (H100), also during a capture.
int64_t multiprocessors_for_clusters(const Context& context) {
  const LaunchShape shape{
      .blocks = 1, .threads = kMaxTeam, .blocks_y = kClusterBlocks, .is_clustered = true};
  int clusters = 0;
  check(cudaOccupancyMaxActiveClusters(&clusters, occupancy_probe,
                                       LaunchConfig(context, shape).get()));
  return clusters * kClusterBlocks / (context.device().threads_per_sm / kMaxTeam);
}

void reduce_by_clusters(Context& context, const Job& job) {
  const auto strip_rows = static_cast<int>(ceil_div(job.rows, kWarps * kWarp) * kWarp);
  const LaunchShape shape{.blocks = job.groups * job.columns,
                          .threads = kClusterThreads,
                          .shared_bytes = sizeof(ExactRoom<float>),
                          .blocks_y = kClusterBlocks,
                          .is_clustered = true};
  with_narrow_type(job.values.dtype, [&]<class T>(T /*zero*/) {
    with_sum_type<float>(context, job, [&](auto sum) {
      launch(context, sum_in_cluster<T, decltype(sum)>, shape, *strided_view(job),
             FastDivisor<int>(static_cast<int>(job.columns)), strip_rows, job);
    });
  });
}

}  // namespace reduce::cuda
