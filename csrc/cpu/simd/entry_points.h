// Fills in the table of loops for the instruction set that the including file names.
#pragma once

#include "cpu/simd/moved_columns.h"
#include "cpu/simd/short_groups.h"
#include "cpu/simd/transforms.h"
#include "cpu/simd/tree_search.h"

namespace reduce::cpu::REDUCE_SET {

template <class State, class T = typename State::Element>
__attribute__((noinline)) void reduce_block(const Block<T>& block,
                                            Lanes<typename State::Word>& lanes) {
  const auto [data, rows, width, stride] = block;
  // rows_to_join() gives single columns a width of 32 and N×3 clouds a width of 48, so those widths
  // have special loops. Compensated sums would not gain from them, being bound by arithmetic.
  if constexpr (!std::is_same_v<State, Estimates<T>>) {
    if (width == 32 && stride == 32) return reduce_packed_rows<State, 32>(lanes, data, rows);
    if (width == 48 && stride == 48) return reduce_packed_rows<State, 48>(lanes, data, rows);
  }
  reduce_rows<State>(lanes, 0, width, StridedRows<T>{data, stride}, rows);
}

template <class T>
bool try_add(const Block<T>& block, Lanes<double>& lanes) {
  return is_exact(&lanes, [&] { reduce_block<BareSums<T>>(block, lanes); });
}

template <class T>
RunOutcome try_reduce(const Job& job, const GroupRun& run) {
  if (job.combine == Combine::kExtremes) return find_extremes_of_groups<T>(job, run);
  if constexpr (sizeof(T) < 8) {
    if (sums_gathered_products(job) && !job.drops_rows()) return try_sum_products<T>(job, run);
  }
  if (!job.are_bare_values() || job.correction != 0) return try_sum_staged(job, run);
  return try_sum_groups<T>(job, run);
}

template <class T>
uint64_t add_consecutive(const T* data, int64_t count) {
  // Integers of 8 or 16 bits fill more lanes if each step first adds them in 32 bits.
  using Partial = std::conditional_t<sizeof(T) <= 2, int32_t, uint64_t>;
  constexpr int64_t kStep = kPrefetchBytes / 4 / sizeof(T);
  uint64_t sum = 0;
  for (int64_t first = 0; first < count; first += kStep) {
    const int64_t end = min(count, first + kStep);
    for (int64_t at = first; at < end; at += kCacheLineBytes / sizeof(T))
      __builtin_prefetch(data + at + kPrefetchBytes / sizeof(T));
    Partial partial = 0;
    for (int64_t i = first; i < end; ++i) partial += data[i];
    sum += partial;
  }
  return sum;
}

inline uint64_t add_integers(const void* data, DType dtype, int64_t count) {
  return with_integer_type(dtype, [&]<class T>(T /*zero*/) {
    return add_consecutive(static_cast<const T*>(data), count);
  });
}

template <class T>
consteval TypedLoops<T> loops_of() {
  TypedLoops<T> loops{};
  loops.try_add = try_add<T>;
  loops.estimate = reduce_block<Estimates<T>>;
  loops.find_extremes = reduce_block<ExtremeKeys<T>>;
  loops.try_reduce = try_reduce<T>;
  loops.move_columns = move_columns<T>;
  if constexpr (sizeof(T) < 8) {
    loops.add_roughly = reduce_block<RoughSums<T>>;
    loops.add_gathered = add_gathered<T>;
  }
  if constexpr (sizeof(T) > 2) loops.search_tree = search_tree<T>;
  return loops;
}

consteval Loops all_loops(const char* name) {
  return {loops_of<Float16>(), loops_of<BFloat16>(), loops_of<float>(), loops_of<double>(),
          add_integers,        add_staged,           store_exact_sums,  store_intervals,
          store_formula,       store_transform,      add_dots,          name};
}

}  // namespace reduce::cpu::REDUCE_SET
