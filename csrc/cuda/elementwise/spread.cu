// Gathers, and the backward passes of sums, means and extremes, for rows of whole 16-byte vectors.
// The general elementwise kernels give the same bits, but they branch for each tile, which leaves a
// thread only one load in flight.
#include "cuda/load/member_tiles.cuh"

namespace reduce::cuda {
namespace {

constexpr int kRowsPerStep = 4;

template <class T>
using Vector = Pack<T, sizeof(uint4) / sizeof(T)>;

// Stores `finish(k, read(k, group))` for the chunk's k-th member, or `blank` if it is not kept.
template <class Read, class Finish>
REDUCE_DEVICE void write_vectors(const MemberTiles& tiles, void* result, uint4 blank,
                                 const Read& read, const Finish& finish) {
  const int rows = tiles.rows_in_chunk();
  uint4* vectors =
      static_cast<uint4*>(result) + tiles.first_number() * tiles.per_row + tiles.thread_tile();
#pragma unroll 1
  for (int first = tiles.thread_row(); first < rows; first += kRowsPerStep * tiles.down) {
    decltype(read(0, 0)) loaded[kRowsPerStep] = {};
    bool is_kept[kRowsPerStep];
#pragma unroll
    for (int i = 0; i < kRowsPerStep; ++i) {
      const int k = first + i * tiles.down;
      const int64_t group = k < rows ? tiles.group_of(k) : -1;
      is_kept[i] = group >= 0;
      if (is_kept[i]) loaded[i] = read(k, group);
    }
#pragma unroll
    for (int i = 0; i < kRowsPerStep; ++i) {
      const int k = first + i * tiles.down;
      // A streaming store leaves the groups' rows in the cache.
      if (k < rows) __stcs(vectors + k * tiles.per_row, is_kept[i] ? finish(k, loaded[i]) : blank);
    }
  }
}

template <class T>
REDUCE_DEVICE Vector<T> vector_of(const OfGroups& array, int64_t group, int64_t tile) {
  return reinterpret_cast<const Vector<T>*>(static_cast<const T*>(array.data) +
                                            group * array.row_stride)[tile];
}

template <class T, class Value>
REDUCE_DEVICE uint4 rounded_vector(const Value& value) {
  using Bits = StoredBitsOf<T>;
  return std::bit_cast<uint4>(
      Vector<Bits>::of([&](int i) { return static_cast<Bits>(round_to(value(i), kDTypeOf<T>)); }));
}

// `rows` has its stride in bytes.
__global__ void __launch_bounds__(kSimpleThreads)
    copy_vectors(const __grid_constant__ MemberTiles tiles, const __grid_constant__ OfGroups rows,
                 void* result, uint4 fill) {
  tiles.find_groups();
  const int64_t tile = tiles.thread_tile();
  write_vectors(
      tiles, result, fill,
      [&](int /*k*/, int64_t group) {
        return reinterpret_cast<const uint4*>(static_cast<const char*>(rows.data) +
                                              group * rows.row_stride)[tile];
      },
      [](int /*k*/, uint4 vector) { return vector; });
}

template <class T>
__global__ void __launch_bounds__(kSimpleThreads)
    divide_vectors(const __grid_constant__ MemberTiles tiles, const __grid_constant__ Spread spread,
                   void* result) {
  __shared__ float divisors[ElementwisePolicy::kMaxRows];
  tiles.find_groups([&](int k, int64_t group) {
    divisors[k] = spread.divisors_of(Tile<float, 1>{{0, group}, 0})[0];
  });
  const int64_t tile = tiles.thread_tile();
  write_vectors(
      tiles, result, {},
      [&](int /*k*/, int64_t group) { return vector_of<T>(spread.shares, group, tile); },
      [&](int k, const Vector<T>& vector) {
        const float divisor = divisors[k];
        if (divisor == 1) return rounded_vector<T>([&](int i) { return as_real(vector[i]); });
        return rounded_vector<T>([&](int i) { return share_of(as_real(vector[i]), divisor); });
      });
}

// Most extremes are held by one row, whose share then needs no division.
template <class T>
__global__ void __launch_bounds__(kSimpleThreads)
    spread_to_ties(const __grid_constant__ MemberTiles tiles, const __grid_constant__ Spread spread,
                   void* result) {
  constexpr int kCount = sizeof(uint4) / sizeof(T);
  struct Loaded {
    Vector<T> shares;
    Pack<int, kCount> counts;
    unsigned ties;
  };
  tiles.find_groups();
  const int64_t tile = tiles.thread_tile();
  const uint8_t* ties = spread.ties.at(tiles.first_number(), tile * kCount);
  const int shift = static_cast<int>(tile) * kCount & (kTiesPerByte - 1);
  write_vectors(
      tiles, result, {},
      [&](int k, int64_t group) {
        Loaded loaded{vector_of<T>(spread.shares, group, tile), Pack<int, kCount>::all(1),
                      ties[k * spread.ties.row_bytes]};
        const int* counts =
            static_cast<const int*>(spread.divisors.data) + group * spread.divisors.row_stride;
        if (spread.divisors)
          loaded.counts = reinterpret_cast<const Pack<int, kCount>*>(counts)[tile];
        return loaded;
      },
      [&](int /*k*/, const Loaded& loaded) {
        return rounded_vector<T>([&](int i) {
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
  launch(context, copy_vectors, tiles.shape(), tiles, rows, result, std::bit_cast<uint4>(blank));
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
    launch(context, spread.ties ? spread_to_ties<T> : divide_vectors<T>, tiles.shape(), tiles,
           spread, result.data);
  });
  return true;
}

}  // namespace reduce::cuda
