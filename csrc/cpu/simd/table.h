// The vector loops, as code for any processor sees them. This folder builds them for each
// instruction set. A lane reduces one column of a block of rows, and many lanes side by side fill
// the vectors.
#pragma once

#include <algorithm>
#include <bitset>
#include <string_view>

#include "cpu/float_mode.h"
#include "elementwise/dots.h"
#include "elementwise/operation.h"
#include "exact/estimate.h"
#include "exact/extremes.h"
#include "job/strided_view.h"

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

// A lane's state has up to four parts. The functions below read what each loop leaves there.
template <class Word>
struct Lanes {
  alignas(64) LaneRow<Word> part[4];
};

inline Estimate estimate_in(const Lanes<double>& lanes, int lane) {
  return {lanes.part[0][lane], lanes.part[1][lane], lanes.part[2][lane]};
}

// What try_add() left. Cutting a float64 that is not finite loses which one it was.
template <class T>
REDUCE_INLINE Estimate bare_sum(const Lanes<double>& lanes, int lane) {
  const double trailing = sizeof(T) == 8 ? lanes.part[1][lane] : 0;
  return {lanes.part[0][lane], trailing, is_finite(trailing) ? 0 : HUGE_VAL};
}

// Parts that hold a rounded sum. The next part has the sum of the sizes of its terms.
enum RoughPart : uint8_t { kTermsPart = 0, kWeightsPart = 2 };

// Each addition erred by at most 2^-53 of the sum of sizes.
inline Estimate rough_sum(const Lanes<double>& lanes, int lane, int64_t rows,
                          RoughPart part = kTermsPart) {
  const double sizes = lanes.part[part + 1][lane];
  return {lanes.part[part][lane], 0, sizes * static_cast<double>(rows) * 0x1p-53};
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

// Only such results can be settled by float64 sums that rounded.
inline bool has_narrow_results(const Job& job) {
  return job.result_dtype < DType::kFloat64 && job.precise_result == nullptr &&
         job.states == nullptr;
}

inline bool sums_gathered_products(const Job& job) {
  const bool has_one_weight = job.divides_by_weight() && !job.weights.has_heads();
  return job.weights && has_adjacent_terms(job) && has_narrow_results(job) && job.correction == 0 &&
         (job.divide_by == DivideBy::kOne || has_one_weight);
}

// Unweighted covariances of narrow values.
inline bool sums_outer_products(const Job& job) {
  return job.term == TermKind::kOuter && job.values.dtype < DType::kFloat64 && !job.weights &&
         has_narrow_results(job);
}

// Whether store_brackets() can settle the job's sums.
inline bool takes_intervals(const Job& job) {
  return job.has_narrow_terms() && job.are_simple() && has_narrow_results(job) &&
         has_directed_rounding();
}

// The most rows that store_brackets() can divide by.
inline constexpr int64_t kMaxIntervalRows = SmallCount::kLimit / 2;

// Some columns of the groups from `first` on. The run ends at `end`, when the lanes are full, or
// before a group of over `most_rows`. Its results are adjacent: all columns, or one group.
struct GroupRun {
  int64_t first;
  int64_t end;
  int64_t most_rows;
  int64_t first_column;
  int columns;
};

// Each result of a run has one lane.
template <class Word>
struct RunTotals {
  Lanes<Word> lanes;
  alignas(64) LaneRow<int> counts;
  int64_t end;  // of the groups
  int used;     // of the lanes

  // Keeps the sums that were rounded down, so that those rounded up can take their place.
  void keep_lows() { std::copy_n(lanes.part[0], used, lanes.part[1]); }
};

// Bit i says that the results of the run's group i are not settled.
using UndecidedGroups = std::bitset<kMaxLanes>;

struct RunOutcome {
  int64_t end;
  UndecidedGroups undecided;
};

template <class T>
struct TypedLoops {
  // Bare float64 sums: a head, and for float64 terms a tail. False if any addition rounded.
  bool (*try_add)(const Block<T>&, Lanes<double>&);
  // Rounded sums, then the sums of sizes that bound their error. For narrow types only.
  void (*add_roughly)(const Block<T>&, Lanes<double>&);
  void (*estimate)(const Block<T>&, Lanes<double>&);
  void (*find_extremes)(const Block<T>&, Lanes<BitsOf<T>>&);
  // For a job that has_adjacent_terms(): the sums of some rows and columns of a group, from a lane
  // on. With weights they are rough sums.
  void (*add_gathered)(const Job&, int64_t group, RowRange rows, RowRange columns, Lanes<double>&,
                       int lane);
  // For a job that sums_outer_products(): a lane for each entry of the square matrix, with its sum
  // and then a bound on that sum's error.
  void (*add_outer)(const Block<T>&, const double* center, Lanes<double>&);
  // From rows to stored results.
  RunOutcome (*try_reduce)(const Job&, const GroupRun&);
};

struct Loops : TypedLoops<Float16>, TypedLoops<BFloat16>, TypedLoops<float>, TypedLoops<double> {
  // Of consecutive integers. It wraps around.
  uint64_t (*add_integers)(const void* data, DType dtype, int64_t count);
  // These two store the results of a run's sums of narrow terms: exact ones, or after keep_lows().
  void (*store_whole_sums)(const Job&, const GroupRun&, const RunTotals<double>&);
  UndecidedGroups (*store_intervals)(const Job&, const GroupRun&, const RunTotals<double>&);
  // For a map that kTakesBlocks. Both need members, and columns.
  void (*store_formula)(const Members&, const ElementwiseOp&, RowRange numbers);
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
