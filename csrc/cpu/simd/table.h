// The vector loops, as code for any processor sees them. This folder builds them for each
// instruction set. A lane reduces one column of a block of rows, and many lanes side by side fill
// the vectors.
#pragma once

#include <string_view>

#include "exact/estimate.h"
#include "exact/extremes.h"
#include "job/plain_view.h"
#include "maps/dots.h"
#include "maps/row_map.h"

namespace reduce::cpu {

// The state of this many lanes stays in the L1 cache.
inline constexpr int kMaxLanes = 1024;
// The 32-bit lanes of the widest vector.
inline constexpr int kVectorLanes = 16;
// Rows to look ahead when `order` makes the reads jump.
inline constexpr int64_t kPrefetchRows = 32;

// Loops store whole vectors, so there is room for one past the last lane.
template <class Word>
using LaneRow = Word[kMaxLanes + kVectorLanes];

// A lane's state has up to three parts. The functions below read what each loop leaves there.
template <class Word>
struct Lanes {
  alignas(64) LaneRow<Word> part[3];
};

inline Estimate estimate_in(const Lanes<double>& lanes, int lane) {
  return {lanes.part[0][lane], lanes.part[1][lane], lanes.part[2][lane]};
}

// What try_add() left. Cutting a float64 that is not finite loses which one it was.
template <class T>
REDUCE_INLINE Estimate bare_sum(const Lanes<double>& lanes, int lane) {
  const double tail = sizeof(T) == 8 ? lanes.part[1][lane] : 0;
  return {lanes.part[0][lane], tail, is_finite(tail) ? 0 : HUGE_VAL};
}

// What add_roughly() left. Each addition erred by at most 2^-53 of the sum of sizes.
inline Estimate rough_sum(const Lanes<double>& lanes, int lane, int64_t rows) {
  return {lanes.part[0][lane], 0, lanes.part[1][lane] * static_cast<double>(rows) * 0x1p-53};
}

template <class Key>
REDUCE_INLINE Extremes<Key> extremes_in(const Lanes<Key>& lanes, int lane) {
  return {lanes.part[0][lane], lanes.part[1][lane]};
}

// Lane i takes data[row * stride + i] of each row.
template <class T>
struct Block {
  const T* data;
  int64_t rows;
  int width;
  int64_t stride;
};

// Products round as they add up, so only narrow results can be settled without an exact sum.
inline bool sums_listed_products(const Job& job) {
  return job.weights && has_listed_rows(job) && job.divide_by == DivideBy::kOne &&
         job.result_kind < Kind::kFloat64;
}

// Some columns of the groups from `first` on. The run ends at `end`, when the lanes are full, or
// before a group of over `most_rows`. Its results are adjacent: all columns, or one group.
struct GroupRun {
  int64_t first;
  int64_t end;
  int64_t most_rows;
  int64_t first_column;
  int columns;
};

struct RunOutcome {
  int64_t end;
  bool stored;
};

template <class T>
struct TypedLoops {
  // Bare float64 sums: a head, and for float64 terms a tail. False if any addition rounded.
  bool (*try_add)(const Block<T>&, Lanes<double>&);
  // Rounded sums, then the sums of sizes that bound their error. For narrow types only.
  void (*add_roughly)(const Block<T>&, Lanes<double>&);
  void (*estimate)(const Block<T>&, Lanes<double>&);
  void (*find_extremes)(const Block<T>&, Lanes<BitsOf<T>>&);
  // For a job that has_listed_rows(): the sums of some rows and columns, from a lane on. With
  // weights they are as add_roughly() leaves them. For narrow types only.
  void (*add_listed)(const Job&, RowRange rows, RowRange columns, Lanes<double>&, int lane);
  // From rows to stored results.
  RunOutcome (*try_reduce)(const Job&, const GroupRun&);
};

struct Loops : TypedLoops<Float16>, TypedLoops<BFloat16>, TypedLoops<float>, TypedLoops<double> {
  // Of consecutive integers. It wraps around.
  uint64_t (*add_integers)(const void* data, Kind kind, int64_t count);
  // For a map that kTakesBlocks. Both need members, and columns.
  void (*store_formula)(const Members&, const RowMap&, RowRange numbers);
  void (*add_dots)(const Members&, const Dots&, RowRange numbers);
  const char* name;

  template <class T>
  const TypedLoops<T>& of() const {
    return *this;
  }
};

extern const Loops kPortableLoops, kAvx2Loops, kAvx512Loops;

// The widest that this processor can run, up to `limit`: "AVX512", "AVX2" or anything else.
inline const Loops& widest_loops([[maybe_unused]] std::string_view limit) {
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C too.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  if (avx2 && avx512 && limit == "AVX512") return kAvx512Loops;
  if (avx2 && limit.starts_with("AVX")) return kAvx2Loops;
#endif
  return kPortableLoops;
}

}  // namespace reduce::cpu
