// The atomic scatter route for sums: a few narrow columns in many groups, by integer atomics. Each
// value becomes a fixed-point number of two digits, each in an int64, scaled to the largest
// magnitude in its column. A flag is raised if any value has bits below the low digit or is not
// finite, or if a sum fails the rounding test. The caller then sorts the rows instead.
#include "cuda/accumulate/rounding_test.cuh"
#include "cuda/load/row_step.cuh"

namespace reduce::cuda {
namespace {

struct Table {
  // The shape is [2 digits, copies, groups, fields]. The field after the columns counts rows. Few
  // values have a low digit, so the low digits lie apart, where they stay out of the cache.
  unsigned long long* words;
  int64_t digit_stride;
  int copies;  // a power of two
  int fields_log2;
  int digit_bits;       // so few that one digit from every row adds up in an int64
  const float* ranges;  // each column's minimum, then each one's maximum
  int* failed;

  REDUCE_DEVICE int field_of(int64_t thread) const {
    return static_cast<int>(thread) & ((1 << fields_log2) - 1);
  }

  // The high digit counts units of 2^unit_of(job, column).
  REDUCE_DEVICE int unit_of(const Job& job, int column) const {
    const float largest = fmaxf(fabsf(ranges[column]), fabsf(ranges[job.columns + column]));
    return decompose(largest).exponent + FLT_MANT_DIG - digit_bits;
  }

  REDUCE_DEVICE unsigned long long* at(const Job& job, int64_t copy, int64_t group) const {
    return words + ((copy * job.groups + group) << fields_log2);
  }
};

// size * 2^shift, as a whole number and the bits of `size` that fall below it.
struct Cut {
  uint64_t whole;
  unsigned rest;
};

// `size` is under 2^24, and the whole number fits.
REDUCE_DEVICE Cut cut(unsigned size, int shift) {
  const int dropped = min(max(-shift, 0), FLT_MANT_DIG);
  return {uint64_t{size >> dropped} << max(shift, 0), size & ((1U << dropped) - 1)};
}

// The threads of a row add to neighbouring words, which reach the L2 cache as one request.
template <class T>
__global__ void add_digits(const __grid_constant__ Job job, Table table) {
  constexpr int kRows = kScatteredPerThread;
  const int field = table.field_of(thread_in_block());
  if (field > job.columns) return;
  const bool counts = field == job.columns;
  const int column = counts ? 0 : field;
  if (!is_finite(table.ranges[column]) || !is_finite(table.ranges[job.columns + column])) {
    *table.failed = 1;
    return;
  }
  const int down = kSimpleThreads >> table.fields_log2;
  const int64_t first =
      int64_t{blockIdx.x} * down * kRows + (thread_in_block() >> table.fields_log2);
  const RowStep<kRows> step({{first, min(job.rows, first + down * kRows)}, down});
  int64_t entry[kRows];
  step.fetch(job.list, entry, ReadOnce{});
  T raw[kRows] = {};
  step.visit(static_cast<const T*>(job.values.data) + column * job.values.column_stride,
             job.values.row_stride, [&](int i, const T* value) { raw[i] = ReadOnce{}(value); });
  const int unit = table.unit_of(job, column);
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (checked_group(job, entry[i], step.has(i)) < 0) continue;
    const Scaled<int> term = counts ? Scaled<int>{1, unit} : decompose(as_real(raw[i]));
    const auto add = [&](unsigned long long* word, uint64_t size) {
      atomicAdd(word, term.integer < 0 ? 0 - size : size);
    };
    unsigned long long* word =
        table.at(job, (first + i * down) & (table.copies - 1), entry[i]) + field;
    const Cut high = cut(abs(term.integer), term.exponent - unit);
    add(word, high.whole);
    if (high.rest == 0) continue;
    const Cut low = cut(high.rest, term.exponent - unit + table.digit_bits);
    add(word + table.digit_stride, low.whole);
    if (low.rest != 0) *table.failed = 1;
  }
}

__global__ void __maxnreg__(kRegistersFor1536)
    round_digits(const __grid_constant__ Job job, Table table) {
  const int64_t group = thread_in_grid() >> table.fields_log2;
  const int field = table.field_of(thread_in_block());
  int64_t digits[2] = {};
#pragma unroll 4
  for (int copy = 0; copy < (group < job.groups ? table.copies : 0); ++copy) {
    const unsigned long long* word = table.at(job, copy, group) + field;
    digits[0] = wrapping_add(digits[0], static_cast<int64_t>(word[0]));
    digits[1] = wrapping_add(digits[1], static_cast<int64_t>(word[table.digit_stride]));
  }
  const int64_t count =
      __shfl_sync(kWholeWarp, digits[0], static_cast<int>(job.columns), 1 << table.fields_log2);
  if (group >= job.groups || field >= job.columns) return;
  const Target target{group, field, count};
  const auto unit_of = [&](int digit) {
    return power_of_two(table.unit_of(job, field) - digit * table.digit_bits);
  };
  if (is_simple(job, target)) {
    Interval<double> sum = interval_of_multiple(digits[0], unit_of(0));
    if (digits[1] != 0) sum.merge(interval_of_multiple(digits[1], unit_of(1)));
    if (try_store_simple(job, target, sum)) return;
  }
  Estimate sum;
  for (int k = 0; k < 2; ++k) {
    sum.add(static_cast<double>(digits[k] >> 32) * 0x1p32 * unit_of(k));
    sum.add(static_cast<double>(static_cast<uint32_t>(digits[k])) * unit_of(k));
  }
  if (!try_store_estimate(job, target, sum)) *table.failed = 1;
}

}  // namespace

OnlyIf scatter_sums_atomically(Context& context, const Job& job, const float* ranges) {
  Table table{};
  table.copies = 1;
  while (table.copies < AtomicScatterPolicy::kMaxCopies &&
         2 * table.copies * job.groups <= AtomicScatterPolicy::kMaxCopiedGroups) {
    table.copies *= 2;
  }
  table.fields_log2 = bit_width(job.columns);
  table.digit_bits = 63 - bit_width(job.rows);
  table.digit_stride = table.copies * job.groups << table.fields_log2;
  table.ranges = ranges;
  table.words = cleared_scratch<unsigned long long>(context, 2 * table.digit_stride + 1);
  table.failed = reinterpret_cast<int*>(table.words + 2 * table.digit_stride);
  const int64_t threads = ceil_div(job.rows << table.fields_log2, kScatteredPerThread);
  with_narrow_type(job.values.dtype, [&]<class T>(T /*zero*/) {
    launch(context, add_digits<T>, one_thread_each(threads), job, table);
  });
  launch(context, round_digits, one_thread_each(job.groups << table.fields_log2), job, table);
  return {table.failed};
}

}  // namespace reduce::cuda
