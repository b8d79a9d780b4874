// The one vector loop, compiled for each instruction set.
#include "cpu/lanes.h"

namespace reduce::cpu {
namespace {

// Lanes live in memory, so each load and store of one is spread over this many rows.
constexpr int kRowsPerStep = 8;
// The hardware does not see one stream in a step's rows. This far ahead covers memory's latency.
constexpr int64_t kPrefetchBytes = 4096;
constexpr int64_t kLineBytes = 64;

template <class T>
REDUCE_INLINE void prefetch_step(const T* data, int width, int64_t stride) {
  const auto width_bytes = static_cast<int64_t>(width * sizeof(T));
  const auto stride_bytes = static_cast<int64_t>(stride * sizeof(T));
  const char* ahead =
      reinterpret_cast<const char*>(data) + larger(kPrefetchBytes, kRowsPerStep * stride_bytes);
  for (int64_t line = 0; line < width_bytes; line += kLineBytes) {
#pragma GCC unroll 8
    for (int row = 0; row < kRowsPerStep; ++row)
      __builtin_prefetch(ahead + row * stride_bytes + line);
  }
}

template <int kRows, class Lane, class T>
REDUCE_INLINE void add_step(typename Lane::Row* __restrict lanes, int width,
                            const T* __restrict data, int64_t stride) {
  for (int lane = 0; lane < width; ++lane) {
    Lane state = lanes->get(lane);
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) state.add(data[row * stride + lane]);
    lanes->set(lane, state);
  }
}

template <class Lane, class T>
REDUCE_INLINE void add_portably(typename Lane::Row& lanes, const LaneBlock<T>& block) {
  const auto [data, rows, width, stride, far] = block;
  int64_t row = 0;
  for (; row + kRowsPerStep <= rows; row += kRowsPerStep) {
    if (far) prefetch_step(data + row * stride, width, stride);
    add_step<kRowsPerStep, Lane>(&lanes, width, data + row * stride, stride);
  }
  for (; row < rows; ++row) add_step<1, Lane>(&lanes, width, data + row * stride, stride);
}

#ifdef __x86_64__
template <class Lane, class T>
__attribute__((target("avx2"))) void add_with_avx2(typename Lane::Row& lanes,
                                                   const LaneBlock<T>& block) {
  add_portably<Lane>(lanes, block);
}

template <class Lane, class T>
__attribute__((target("avx512f,avx512vl,avx512bw,avx512dq"))) void add_with_avx512(
    typename Lane::Row& lanes, const LaneBlock<T>& block) {
  add_portably<Lane>(lanes, block);
}
#endif

}  // namespace

template <class Lane, class T>
void add_rows([[maybe_unused]] InstructionSet set, typename Lane::Row& lanes,
              const LaneBlock<T>& block) {
#ifdef __x86_64__
  if (set == InstructionSet::kAvx512) return add_with_avx512<Lane>(lanes, block);
  if (set == InstructionSet::kAvx2) return add_with_avx2<Lane>(lanes, block);
#endif
  add_portably<Lane>(lanes, block);
}

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types.
#define REDUCE_INSTANTIATE(T)                                                                \
  template void add_rows<SumLane<T>>(InstructionSet, SumLane<T>::Row&, const LaneBlock<T>&); \
  template void add_rows<ExtremesLane<T>>(InstructionSet, ExtremesLane<T>::Row&,             \
                                          const LaneBlock<T>&);
// NOLINTEND(bugprone-macro-parentheses)
REDUCE_INSTANTIATE(Float16)
REDUCE_INSTANTIATE(BFloat16)
REDUCE_INSTANTIATE(float)
REDUCE_INSTANTIATE(double)

}  // namespace reduce::cpu
