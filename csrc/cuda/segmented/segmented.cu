// The kernels of the segmented route, by scope. A thread group encloses the sums of one tile,
// merges them within its scope, and runs the rounding test. An output that the test leaves
// undecided gets a retry, most often with one more word of precision, and then the exact pass.
#include "cuda/device/cluster.cuh"
#include "cuda/nd_plan.h"
#include "cuda/segmented/across_blocks.cuh"

namespace reduce::cuda {
namespace {

// A tuned loader has its own register limit, unless its totals need more. Of the other loaders, the
// N-d one needs fewer registers for integer sums.
template <class Loader, class Total>
constexpr int registers_for() {
  if constexpr (kIsTuned<Loader>) {
    const bool is_large = std::is_same_v<Total, ThreeWordSum> && Loader::kSums > 2;
    return is_large ? kRegistersFor1024 : Loader::kShape.registers;
  }
  const bool sums_integers = ArgumentsFor<Loader>::kIsNd && !kIsEnclosure<Total>;
  return sums_integers ? kRegistersFor1280 : kRegistersFor1024;
}

// Two of the largest strided blocks must fit a multiprocessor, and an Interval needs no more
// registers than that allows. In smaller blocks, a ThreeWordSum gets more registers, so that its
// thread issues all the loads of a step before it adds.
template <class Loader, class Total>
constexpr int registers_in_grid(int strided_threads) {
  const bool takes_fewest =
      strided_threads == kMaxThreads || std::is_same_v<Total, Interval<double>>;
  return !ArgumentsFor<Loader>::kIsNd && takes_fewest ? kRegistersFor2048
                                                      : registers_for<Loader, Total>();
}

// The scope of a warp or a block, for groups that may differ in length.
template <class Loader, class Total>
__global__ void __maxnreg__((registers_for<Loader, Total>()))
    reduce_in_block(const __grid_constant__ ArgumentsFor<Loader> arguments) {
  let_successor_start();
  const auto reduce_tiles_of = [&](unsigned block) REDUCE_INLINE_LAMBDA {
    reduce_and_retry<IndexFor<Loader>, /*kMaySpanWarps=*/!kIsGathered<Loader>>(
        arguments.layout, arguments.view, threads_of<Loader>(arguments.layout), block,
        [&](const auto& work)
            REDUCE_INLINE_LAMBDA { return reduce_tile<Loader, Total>(arguments, work); },
        [&](const auto& work, unsigned undecided)
            REDUCE_INLINE_LAMBDA { retry_tile<Loader, Total>(arguments, work, undecided); });
  };
  if constexpr (std::is_same_v<typename Loader::View, Job>) {
    if (arguments.only_if.is_already_done()) return;
    const unsigned turns = kIsGathered<Loader> ? arguments.turns : 1;
#pragma unroll 1
    for (unsigned turn = 0; turn < turns; ++turn) reduce_tiles_of(blockIdx.x * turns + turn);
    if (!arguments.view.values.gather.checks_unread) return;
    kIsGathered<Loader> ? check_gather(arguments.view) : check_unread_gather(arguments.view);
  } else {
    reduce_tiles_of(blockIdx.x);
  }
}

// The scope of the grid: gridDim.y blocks share each tile, and leave their totals to
// merge_blocks(). The N-d loaders use this kernel in the scope of a warp or a block too: gridDim.y
// is then 1, and each block finishes its own tiles. A strided tile has whole blocks, of
// 2^kLanesLog2 threads.
template <class Loader, class Total, int kLanesLog2 = 0, bool kIsNd = ArgumentsFor<Loader>::kIsNd>
__global__ void __maxnreg__((registers_in_grid<Loader, Total>(1 << kLanesLog2)))
    reduce_in_grid(const __grid_constant__ BlockTotals block_totals,
                   const __grid_constant__ ArgumentsFor<Loader> arguments) {
  let_successor_start();
  const ThreadGroup threads =
      kIsNd ? threads_of<Loader>(arguments.layout) : ThreadGroup{kLanesLog2};
  const auto work = assignment_in_grid<Loader>(arguments, threads, blockIdx.x, /*reports=*/false);
  auto totals = totals_of_lane<Loader, Total>(arguments.view, work, blockIdx.y, gridDim.y);
  threads.merge_before_vote(totals);
  if constexpr (kIsNd) {
    if (gridDim.y == 1) {
      const unsigned undecided = store_tile<Loader>(arguments, work, totals);
      if constexpr (kIsEnclosure<Total>) {
        if (__builtin_expect(!threads.any(undecided != 0), 1)) return;
        retry_tile<Loader, Total>(
            arguments, assignment_in_grid<Loader>(arguments, threads, opaque(blockIdx.x)),
            undecided);
      }
      return;
    }
  }
  if (work.stores()) {
    using Merged = decltype(in_float64(Total{}));
#pragma unroll
    for (int k = 0; k < Loader::kSums; ++k)
      *block_totals.at<Merged, kIsNd>(work.number * Loader::kSums + k, blockIdx.y,
                                      arguments.layout.tiles.value * Loader::kSums) =
          in_float64(totals.total[k]);
  }
  block_totals.clear_meetings();
}

// The scope of a cluster, for a few strided columns. They are too long for one multiprocessor each,
// yet so short that a second launch would be much of the call's time.
//
// The first block merges and rounds. It also runs any retry alone: keeping the other blocks for a
// retry makes every call 3% slower, and the retry no faster (16,384 rows, H200).
template <class Loader, class Total>
__global__ void __maxnreg__(kRegistersFor1024)
    reduce_in_cluster(const __grid_constant__ Arguments<StridedView> arguments) {
#if __CUDA_ARCH__ >= 900
  using Policy = SegmentedPolicy::Cluster;
  constexpr ThreadGroup kThreads{Policy::kThreadsLog2};
  Mailbox::open();
  const auto work = assignment_in_grid<Loader>(arguments, kThreads, blockIdx.x);
  const auto lane =
      totals_of_lane<Loader, Total>(arguments.view, work, blockIdx.y, Policy::kBlocks);
  Mailbox::send(in_float64(lane.total[0]));
  if (blockIdx.y != 0) return;
  unsigned undecided = 0;
  if (thread_in_block() < kWarp) {
    const SmallCount divisor = early_divisor(arguments.outputs(), work.count);
    undecided = store_tile<Loader>(arguments, work, Totals<Interval<double>, 1>{Mailbox::receive()},
                                   &divisor);
  }
  if (__builtin_expect(__syncthreads_or(undecided) == 0, 1)) return;
  retry_tile<Loader, Interval<double>>(
      arguments, assignment_in_grid<Loader>(arguments, kThreads, opaque(blockIdx.x)), 1);
#endif
}

// Only the occupancy query uses this kernel. It needs no other resource, so the number of threads
// alone decides how many of its blocks a multiprocessor holds.
__global__ void __launch_bounds__(kMaxThreads, 1) occupancy_probe() {}

// The launches of one job.
struct SegmentedLaunch {
  Context& context;
  const Plan& plan;
  const Job& job;

  // Calls `function` with an empty total of the type that the loader's terms need.
  template <class Loader, Combine kHow, class Function>
  void with_total(const Function& function) const {
    using Term = typename Loader::Term;
    if constexpr (kHow != Combine::kExactSum) {
      function(IntegerTotal<kHow, Term>{});
    } else if constexpr (requires { requires kIsProduct<typename Loader::Element>; }) {
      function(TwoWordSum{});
    } else if constexpr (sizeof(Term) == 8) {
      function(CompensatedSum<double>{});
    } else if (plan.encloses_in_float64) {
      function(Interval<double>{});
    } else {
      function(std::conditional_t<kIsGathered<Loader>, TwoWordSum, ThreeWordSum>{});
    }
  }

  template <class Loader, class Total>
  LaunchShape shape() const {
    return shape_for(plan.layout, job,
                     max(sizeof(TotalsFor<Loader, Total>),
                         sizeof(TotalsFor<typename Loader::Scalar, RetryTotal<Loader, Total>>)),
                     kOutputsOf<Loader>);
  }

  template <class Loader, Combine kHow = Combine::kExactSum>
  void in_block() const {
    with_total<Loader, kHow>([&]<class Total>(Total /*empty*/) {
      const auto kernel = reduce_in_block<Loader, Total>;
      if constexpr (std::is_same_v<typename Loader::View, Job>) {
        launch(context, kernel, shape<Loader, Total>(),
               Arguments<Job>{plan.layout, plan.only_if, static_cast<unsigned>(plan.layout.turns),
                              job});
      } else {
        launch(context, kernel, shape<Loader, Total>(),
               Arguments<StridedView>{plan.layout, *strided_view(job), job});
      }
    });
  }

  template <class Loader>
  void in_cluster() const {
    with_total<Loader, Combine::kExactSum>([&]<class Total>(Total /*empty*/) {
      LaunchShape clustered = shape<Loader, Total>();
      clustered.is_clustered = true;
      clustered.shared_bytes = max(clustered.shared_bytes, Mailbox::kSharedBytes);
      launch(context, reduce_in_cluster<Loader, Total>, clustered,
             Arguments<StridedView>{plan.layout, *strided_view(job), job});
    });
  }

  template <class Loader, Combine kHow = Combine::kExactSum, class View>
  void in_grid(const View& view) const {
    using Merged = std::conditional_t<kHow == Combine::kExactSum, Float64Sum<typename Loader::Term>,
                                      IntegerSum<uint64_t>>;
    Arguments<View> arguments{plan.layout, view, job};
    const bool has_second_kernel = plan.path.scope == Scope::kGrid;
    const BlockTotals block_totals =
        has_second_kernel ? take_block_totals(sizeof(Merged)) : BlockTotals{};
    with_total<Loader, kHow>([&]<class Total>(Total /*empty*/) {
      const auto kernel = [&] {
        if constexpr (std::is_same_v<View, NdView>) {
          return reduce_in_grid<Loader, Total>;
        } else {
          const int lanes_log2 = plan.layout.lanes_log2;
          return lanes_log2 == 8   ? reduce_in_grid<Loader, Total, 8>
                 : lanes_log2 == 9 ? reduce_in_grid<Loader, Total, 9>
                                   : reduce_in_grid<Loader, Total, 10>;
        }
      }();
      launch(context, kernel, shape<Loader, Total>(), block_totals, arguments);
    });
    if (!has_second_kernel) return;
    arguments.layout = plan.merging;
    LaunchShape second = shape_for(plan.merging, job, sizeof(CompensatedSum<double>), 1);
    second.is_dependent = true;
    launch(context, merge_blocks<typename Loader::Scalar, Merged>, second, block_totals, arguments);
  }

  // The meetings and the totals share one allocation, as each allocation costs the host time.
  BlockTotals take_block_totals(size_t total_bytes) const {
    const int64_t outputs = job.groups * job.columns;
    const int64_t blocks = plan.layout.blocks_per_tile;
    const int64_t meetings = plan.merging.blocks_per_tile > 1 ? outputs : 0;
    // An even number of words keeps the totals aligned.
    const int64_t words = ceil_div(meetings * meeting_words(limb_layout_of(job)), 2) * 2;
    const int64_t total_words = outputs * blocks * total_bytes / sizeof(int64_t);
    return {context.scratch<unsigned long long>(words + total_words), static_cast<int>(words),
            static_cast<int>(blocks)};
  }

  void strided() const {
    with_float_job(job, [&]<class T>(T /*zero*/, auto how) {
      using Loader = StridedLoader<T, LoaderKind::kStrided>;
      if constexpr (sizeof(T) < 8) {
        if (plan.path.scope == Scope::kCluster) return in_cluster<Loader>();
        if (plan.path.scope == Scope::kGrid) return in_grid<Loader>(*view_for_grid(job));
        if (plan.path.loader == LoaderKind::kStridedVec4)
          return in_block<StridedLoader<T, LoaderKind::kStridedVec4>, decltype(how)::value>();
      }
      in_block<Loader, decltype(how)::value>();
    });
  }

  void nd() const {
    using enum LoaderKind;
    const NdView view = NdView::of(job, nd_layout_of(job));
    const LoaderKind kind = plan.path.loader;
    if (job.combine == Combine::kIntegerSum)
      return in_grid<GeneralNdLoader<uint64_t>, Combine::kIntegerSum>(view);
    if (kind == kNdGeneral) return in_grid<GeneralNdLoader<double>>(view);
    with_float_type(job.values.dtype, [&]<class T>(T /*zero*/) {
      if constexpr (sizeof(T) < 8) {
        if (kind == kNdVec4) return in_grid<NdLoader<T, kNdVec4>>(view);
      }
      if (kind == kNdVec2) return in_grid<NdLoader<T, kNdVec2>>(view);
      if (kind == kNdRows) return in_grid<NdLoader<T, kNdRows>>(view);
      in_grid<NdLoader<T, kNdScalar>>(view);
    });
  }
};

}  // namespace

void reduce_segmented(Context& context, const Plan& plan, const Job& job) {
  const SegmentedLaunch run{context, plan, job};
  switch (plan.path.loader) {
    case LoaderKind::kGeneral:
      return with_general_loader<1>(job, [&](auto loader, auto how) {
        run.in_block<typename decltype(loader)::type, decltype(how)::value>();
      });
    case LoaderKind::kWeighted:
      return with_narrow_type(job.values.dtype, [&]<class T>(T /*zero*/) {
        job.divides_by_weight() ? run.in_block<WeightedLoader<T, 1, 2>>()
                                : run.in_block<WeightedLoader<T, 1, 1>>();
      });
    case LoaderKind::kGathered:
      return with_narrow_type(job.values.dtype, [&]<class T>(T /*zero*/) {
        run.in_block<GatheredLoader<T, shape_of(LoaderKind::kGathered, sizeof(T))>>();
      });
    default:
      return is_nd(plan.path.loader) ? run.nd() : run.strided();
  }
}

// The driver counts the clusters that could run at once, and this turns their blocks into
// multiprocessors. The driver answers in a quarter of a microsecond (H100), also during a capture.
int64_t multiprocessors_for_clusters(const Context& context) {
  constexpr int kBlocks = SegmentedPolicy::Cluster::kBlocks;
  const LaunchShape shape{
      .blocks = 1, .threads = kMaxThreads, .blocks_y = kBlocks, .is_clustered = true};
  int clusters = 0;
  check(cudaOccupancyMaxActiveClusters(&clusters, occupancy_probe,
                                       LaunchConfig(context, shape).get()));
  return clusters * kBlocks / (context.device().threads_per_sm / kMaxThreads);
}

}  // namespace reduce::cuda
