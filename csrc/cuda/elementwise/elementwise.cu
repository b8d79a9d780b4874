// Runs elementwise operations and dot products over the members of a grouping.
#include "cuda/load/member_tiles.cuh"

namespace reduce::cuda {
namespace {

// No block has kMaxThreads. The launch bound serves only to limit a thread to kRegistersFor1024.
// With __maxnreg__, the compiler would also give more registers to the operations that need few.
template <class Op, int kCount>
__global__ void __launch_bounds__(kMaxThreads)
    apply_to_members(const __grid_constant__ MemberTiles tiles, const __grid_constant__ Op op) {
  tiles.find_groups();
  tiles.for_each([&](const Member& member, int64_t tile, bool is_present) {
    if (is_present) op.template apply<kCount>(member, tile * kCount);
  });
}

// With no limit, this kernel takes three more registers and 15% more time (H200).
template <class Work>
__global__ void __maxnreg__(kRegistersFor1024)
    add_products(const __grid_constant__ MemberTiles tiles, const __grid_constant__ Dots dots,
                 int lanes_log2) {
  tiles.find_groups();
  const int lanes = 1 << lanes_log2;
  tiles.for_each([&](const Member& member, int64_t tile, bool is_present) {
    const int64_t head = tile >> lanes_log2;
    const int lane = static_cast<int>(tile) & (lanes - 1);
    Work total = member.is_kept() ? dots.lane_total<Work>(member, head, lane) : 0;
    for (int apart = 1; apart < lanes; apart *= 2)
      total += __shfl_xor_sync(kWholeWarp, total, apart);
    if (is_present && lane == 0) dots.result.store(member.number, head, Pack<Work, 1>{total});
  });
}

// A block takes one head of one member. The order of additions leaves room for only one warp to
// add, with a lane for each partial sum. The other warps meanwhile compute the next products.
template <class Work>
__global__ void __launch_bounds__(kMaxThreads)
    add_wide_products(const __grid_constant__ MemberTiles tiles,
                      const __grid_constant__ Dots dots) {
  static_assert(Dots::kMaxLanes * Dots::kLaneColumns == kWarp);
  using Products = Pack<Work, Dots::kLaneColumns>;
  constexpr int kStep = (kMaxThreads - kWarp) * Dots::kLaneColumns;
  __shared__ Products staged[kMaxThreads - kWarp];
  tiles.find_groups();
  if (tiles.rows_in_chunk() == 0) return;
  const Member member = tiles.members.at(tiles.first_number(), tiles.group_of(0));
  const int64_t head = tiles.first_tile();
  const int place = thread_in_block() - kWarp;  // among the threads that load
  Work total = 0;
#pragma unroll 1
  for (int64_t first = 0; member.is_kept() && first < dots.span; first += kStep) {
    Products products{};
    if (place >= 0)
      products = dots.products_from<Work>(member, head, first + place * Dots::kLaneColumns);
    __syncthreads();
    if (place >= 0) staged[place] = products;
    __syncthreads();
    if (place >= 0) continue;
#pragma unroll 31
    for (int k = 0; k < kStep; k += kWarp)
      total += reinterpret_cast<const Work*>(staged)[k + thread_in_block()];
  }
  if (place >= 0) return;
  for (int apart = 1; apart < kWarp; apart *= 2) total += __shfl_xor_sync(kWholeWarp, total, apart);
  if (threadIdx.x == 0) dots.result.store(member.number, head, Pack<Work, 1>{total});
}

// Results are fresh tensors, so if a row is a whole number of vec4s, each vec4 is aligned.
template <class Op>
void run_elementwise(Context& context, const Members& members, const Op& op) {
  const auto in_tiles_of = [&](auto count) {
    const int64_t per_row = members.columns / count;
    const auto tiles = count == 4
                           ? MemberTiles::cached(context, members, per_row, count * sizeof(float))
                           : MemberTiles::of(context, members, per_row);
    launch(context, apply_to_members<Op, decltype(count)::value>, tiles.shape(), tiles, op);
  };
  if constexpr (kTakesTiles<Op>) {
    if (members.span % 4 == 0) return in_tiles_of(std::integral_constant<int, 4>{});
  }
  if constexpr (kIsOneOf<Op, Store<Spread, float>, Store<Spread, double>, Store<Rescale, float>,
                         Store<Transform, double>>) {
    if (members.columns == 3) return in_tiles_of(std::integral_constant<int, 3>{});
  }
  in_tiles_of(std::integral_constant<int, 1>{});
}

}  // namespace

void CudaBackend::elementwise(const Members& members, const ElementwiseOp& op) {
  std::visit(
      [&]<class Op>(const Op& typed) {
        if constexpr (std::is_same_v<Op, Store<Spread, float>>) {
          if (try_spread_vectors(context_, members, typed.formula, typed.result)) return;
        } else if constexpr (requires { typed.fill; }) {
          if (try_copy_vectors(context_, members, typed.rows, typed.result.data, typed.fill))
            return;
        }
        run_elementwise(context_, members, typed);
      },
      op);
}

void CudaBackend::dots(const Members& members, const Dots& dots) {
  const int64_t heads = dots.result.columns;
  if (dots.span >= max(ElementwisePolicy::kMinWideSpan, members.size() * heads) && heads > 0) {
    const auto tiles = MemberTiles::one_for_each_block(members, heads);
    LaunchShape shape = tiles.shape();
    shape.threads = kMaxThreads;
    return launch(context_, dots.in_float64 ? add_wide_products<double> : add_wide_products<float>,
                  shape, tiles, dots);
  }
  const int lanes = dots.lanes();
  const auto tiles = MemberTiles::of(context_, members, heads * lanes, lanes);
  launch(context_, dots.in_float64 ? add_products<double> : add_products<float>, tiles.shape(),
         tiles, dots, bit_width(lanes) - 1);
}

}  // namespace reduce::cuda
