// Gathers, and the backward passes of sums, means and extremes, for rows of whole 16-byte packs.
// They give the bits of the general elementwise kernels, whose choices for each tile keep one load
// in flight.

#include "cuda/load/member_tiles.cuh"

namespace reduce::cuda {
namespace {

// A thread's loads in flight.
constexpr int kRows = 4;

template <class T>
using Line = Pack<T, sizeof(uint4) / sizeof(T)>;

// Stores `finish(k, read(k, group))` for the block's k-th member, or `blank` if it is not kept.
template <class Read, class Finish>
REDUCE_DEVICE void write_lines(const MemberTiles& tiles, void* result, uint4 blank,
                               const Read& read, const Finish& finish) {
  const int rows = tiles.rows_of_block();
  uint4* lines =
      static_cast<uint4*>(result) + tiles.first_number() * tiles.units + tiles.own_unit();
#pragma unroll 1
  for (int first = tiles.own_row(); first < rows; first += kRows * tiles.down) {
    decltype(read(0, 0)) loaded[kRows] = {};
    bool is_kept[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int k = first + i * tiles.down;
      const int64_t group = k < rows ? tiles.group_of(k) : -1;
      is_kept[i] = group >= 0;
      if (is_kept[i]) loaded[i] = read(k, group);
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int k = first + i * tiles.down;
      // Streamed, so that the groups' rows stay in the cache.
      if (k < rows) __stcs(lines + k * tiles.units, is_kept[i] ? finish(k, loaded[i]) : blank);
    }
  }
}

template <class T>
REDUCE_DEVICE Line<T> line_of(const OfGroups& array, int64_t group, int64_t unit) {
  return reinterpret_cast<const Line<T>*>(static_cast<const T*>(array.data) +
                                          group * array.row_stride)[unit];
}

// Rounds `value(i)` for each element.
template <class T, class Value>
REDUCE_DEVICE uint4 rounded_line(const Value& value) {
  using Bits = StoredBitsOf<T>;
  return std::bit_cast<uint4>(
      Line<Bits>::of([&](int i) { return static_cast<Bits>(round_to(value(i), kDTypeOf<T>)); }));
}

// `rows` has its stride in bytes.
__global__ void __launch_bounds__(kSimpleThreads)
    copy_lines(const __grid_constant__ MemberTiles tiles, const __grid_constant__ OfGroups rows,
               void* result, uint4 fill) {
  tiles.find_groups();
  const int64_t unit = tiles.own_unit();
  write_lines(
      tiles, result, fill,
      [&](int /*k*/, int64_t group) {
        return reinterpret_cast<const uint4*>(static_cast<const char*>(rows.data) +
                                              group * rows.row_stride)[unit];
      },
      [](int /*k*/, uint4 line) { return line; });
}

template <class T>
__global__ void __launch_bounds__(kSimpleThreads)
    divide_lines(const __grid_constant__ MemberTiles tiles, const __grid_constant__ Spread spread,
                 void* result) {
  __shared__ float divisors[ElementwisePolicy::kMaxRows];
  tiles.find_groups([&](int k, int64_t group) {
    divisors[k] = spread.divisors_of(Tile<float, 1>{{0, group}, 0})[0];
  });
  const int64_t unit = tiles.own_unit();
  write_lines(
      tiles, result, {},
      [&](int /*k*/, int64_t group) { return line_of<T>(spread.shares, group, unit); },
      [&](int k, const Line<T>& line) {
        const float divisor = divisors[k];
        if (divisor == 1) return rounded_line<T>([&](int i) { return as_real(line[i]); });
        return rounded_line<T>([&](int i) { return share_of(as_real(line[i]), divisor); });
      });
}

// Most ties are alone, and need no division.
template <class T>
__global__ void __launch_bounds__(kSimpleThreads)
    choose_in_lines(const __grid_constant__ MemberTiles tiles,
                    const __grid_constant__ Spread spread, void* result) {
  constexpr int kCount = sizeof(uint4) / sizeof(T);
  struct Loaded {
    Line<T> shares;
    Pack<int, kCount> counts;
    unsigned ties;
  };
  tiles.find_groups();
  const int64_t unit = tiles.own_unit();
  const uint8_t* ties = spread.ties.at(tiles.first_number(), unit * kCount);
  const int shift = static_cast<int>(unit) * kCount & (kTiesPerByte - 1);
  write_lines(
      tiles, result, {},
      [&](int k, int64_t group) {
        Loaded loaded{line_of<T>(spread.shares, group, unit), Pack<int, kCount>::all(1),
                      ties[k * spread.ties.row_bytes]};
        const int* counts =
            static_cast<const int*>(spread.divisors.data) + group * spread.divisors.row_stride;
        if (spread.divisors)
          loaded.counts = reinterpret_cast<const Pack<int, kCount>*>(counts)[unit];
        return loaded;
      },
      [&](int /*k*/, const Loaded& loaded) {
        return rounded_line<T>([&](int i) {
          const bool is_tie = (loaded.ties >> shift & 1U << i) != 0;
          const float share = is_tie ? as_real(loaded.shares[i]) : 0;
          return is_tie && loaded.counts[i] != 1
                     ? share_of(share, static_cast<float>(loaded.counts[i]))
                     : share;
        });
      });
}

}  // namespace

bool try_copy_vectors(Context& context, const Members& members, OfGroups rows, void* result,
                      uint64_t fill) {
  const int size = size_of(rows.dtype);
  const int count = static_cast<int>(sizeof(uint4)) / size;
  if (!has_aligned_vectors(rows, members.columns, count)) return false;
  Pack<uint64_t, 2> blank{};
  for (int i = 0; i < count; ++i)
    std::memcpy(reinterpret_cast<char*>(&blank) + i * size, &fill, size);
  rows.row_stride *= size;
  const MemberTiles tiles =
      MemberTiles::cached(context, members, members.columns / count, sizeof(uint4));
  launch(context, copy_lines, tiles.shape(), tiles, rows, result, std::bit_cast<uint4>(blank));
  return true;
}

bool try_spread_vectors(Context& context, const Members& members, const Spread& spread,
                        const Destination& result) {
  const int count = static_cast<int>(sizeof(uint4)) / size_of(result.dtype);
  const OfGroups& divisors = spread.divisors;
  const bool has_counts =
      divisors.dtype == DType::kInt32 && has_aligned_vectors(divisors, members.columns, count);
  const bool fits_divisors = !spread.ties ? !divisors.has_heads() : !divisors || has_counts;
  if (spread.weights || spread.shares.dtype != result.dtype || !fits_divisors ||
      !has_aligned_vectors(spread.shares, members.columns, count))
    return false;
  const MemberTiles tiles =
      MemberTiles::cached(context, members, members.columns / count,
                          sizeof(uint4) + (has_counts ? count * sizeof(int) : 0));
  with_narrow_type(result.dtype, [&]<class T>(T /*zero*/) {
    launch(context, spread.ties ? choose_in_lines<T> : divide_lines<T>, tiles.shape(), tiles,
           spread, result.data);
  });
  return true;
}

}  // namespace reduce::cuda
