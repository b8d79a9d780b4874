// The loops over rows, for any state of lane_states.h and any way of finding a row.
#pragma once

#include "cpu/simd/lane_states.h"

namespace reduce::cpu::REDUCE_SET {

// The lanes of rows wider than a vector live in memory. A step adds this many rows between loading
// a vector of lanes and storing it again.
inline constexpr int kRowsPerStep = 8;
// A step reads several rows side by side, which the hardware prefetcher does not recognise as one
// stream. Prefetching this far ahead covers the latency of memory.
inline constexpr int64_t kPrefetchBytes = 4096;
inline constexpr int kCacheLineBytes = 64;

// Each of the three structs below is a way of finding rows. `at(row)` gives the start of a row.
// `prefetch(row, start, column)` prefetches what a loop will read some time after that column of
// that row, where `start` is `at(row)`.

template <class T>
struct StridedRows {
  const T* data;
  int64_t stride;
  // Rows that lie a power of two apart already fill one cache set. Prefetching two cache lines
  // further on avoids that set.
  int64_t ahead = max<int64_t>(kPrefetchBytes / sizeof(T), kRowsPerStep* stride) +
                  2 * kCacheLineBytes / sizeof(T);

  REDUCE_INLINE const T* at(int64_t row) const { return data + row * stride; }

  REDUCE_INLINE void prefetch(int64_t /*row*/, const T* start, int64_t column) const {
    __builtin_prefetch(start + (column + ahead));
  }
};

// Consecutive elements, seen as rows of one vector.
template <class T, int kLanes>
struct VectorRows {
  const T* data;

  REDUCE_INLINE const T* at(int64_t row) const { return data + row * kLanes; }

  REDUCE_INLINE void prefetch(int64_t row, const T* start, int64_t /*column*/) const {
    constexpr int64_t kRowsPerCacheLine = min<int64_t>(4, kCacheLineBytes / sizeof(T) / kLanes);
    if ((row & (kRowsPerCacheLine - 1)) == 0)
      __builtin_prefetch(start + kPrefetchBytes / sizeof(T));
  }
};

template <class T>
struct GatheredRows {
  const T* data;
  int64_t stride;
  Gather order;
  int64_t first;
  int64_t last;  // the job's last row, so that prefetching goes on into the next group

  REDUCE_INLINE const T* at(int64_t row) const { return data + order[first + row] * stride; }

  REDUCE_INLINE void prefetch(int64_t row, const T* /*start*/, int64_t column) const {
    __builtin_prefetch(at(min(row + kPrefetchRows, last - first)) + column);
  }
};

// Adds kRows rows that each fit one vector to a state in registers. `Width` is int or Whole.
template <int kRows, class State, class Rows, class Width>
REDUCE_INLINE void add_register_step(State& state, const Rows& rows, int64_t first, Width width) {
  typename State::Terms terms[kRows];
#pragma GCC unroll 4
  for (int row = 0; row < kRows; ++row) {
    const auto* start = rows.at(first + row);
    rows.prefetch(first + row, start, 0);
    terms[row] = load_first<State::kLanes>(start, width);
  }
  accumulate(state, terms);
}

template <class State, class Rows, class Width>
REDUCE_INLINE void add_in_registers(State& state, const Rows& rows, int64_t count, Width width) {
  int64_t row = 0;
  for (; row + 4 <= count; row += 4) add_register_step<4>(state, rows, row, width);
  for (; row < count; ++row) add_register_step<1>(state, rows, row, width);
}

// Adds kRows rows that are wider than a vector to their lanes. If the last columns do not fill a
// vector, their vector is read from further back, so that it ends with the row and overlaps the
// vector before it. Its state is still kept at a multiple of kLanes.
template <int kRows, class State, class Rows>
REDUCE_INLINE void add_memory_step(Lanes<typename State::Word>& lanes, int first_lane, int width,
                                   const Rows& rows, int64_t first) {
  using T = typename State::Element;
  constexpr int kLanes = State::kLanes;
  const T* start[kRows];
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) start[row] = rows.at(first + row);
  const auto add = [&](int64_t lane, int64_t column) REDUCE_INLINE_LAMBDA {
    if (lane % (kCacheLineBytes / sizeof(T)) == 0) {
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) rows.prefetch(first + row, start[row], lane);
    }
    typename State::Terms terms[kRows];
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) terms[row] = load<kLanes>(start[row] + column);
    State state = first == 0 ? State{} : read_state<State>(lanes, first_lane + lane);
    accumulate(state, terms);
    write_state(lanes, first_lane + lane, state);
  };
  int64_t lane = 0;
  for (; lane + kLanes <= width; lane += kLanes) add(lane, lane);
  if (lane < width) add(lane, width - kLanes);
}

// The next four functions reduce `count` rows into `width` lanes from `first_lane` on. They may
// overwrite up to a vector of lanes past those.

// Takes rows that fit one vector.
template <class State, class Rows>
REDUCE_INLINE void reduce_thin_rows(Lanes<typename State::Word>& lanes, int first_lane, int width,
                                    const Rows& rows, int64_t count) {
  State state{};
  add_in_registers(state, rows, count, width);
  write_state(lanes, first_lane, state);
}

// Takes rows that are wider than a vector.
template <class State, class Rows>
REDUCE_INLINE void reduce_wide_rows(Lanes<typename State::Word>& lanes, int first_lane, int width,
                                    const Rows& rows, int64_t count) {
  for (int lane = 0; count == 0 && lane < width; lane += State::kLanes)
    write_state(lanes, first_lane + lane, State{});
  int64_t row = 0;
  for (; row + kRowsPerStep <= count; row += kRowsPerStep)
    add_memory_step<kRowsPerStep, State>(lanes, first_lane, width, rows, row);
  if (row + 4 <= count) {
    add_memory_step<4, State>(lanes, first_lane, width, rows, row);
    row += 4;
  }
  for (; row < count; ++row) add_memory_step<1, State>(lanes, first_lane, width, rows, row);
  // The last vector's state moves back to its columns. The lanes that it overlaps hold the same
  // totals.
  if (const int left = width & (State::kLanes - 1); left != 0)
    write_state(lanes, first_lane + width - State::kLanes,
                read_state<State>(lanes, first_lane + width - left));
}

// One copy of the large loop above, which blocks and runs share. No store can change a copy of
// `rows`, so its fields stay in registers.
template <class State, class Rows>
__attribute__((noinline)) void call_wide_rows(Lanes<typename State::Word>& lanes, int first_lane,
                                              int width, const Rows& rows, int64_t count) {
  reduce_wide_rows<State>(lanes, first_lane, width, Rows(rows), count);
}

// Takes rows of any width. A call slows short groups by up to a tenth, so sums of float32, which
// are the most common, do without one.
template <class State, class Rows>
REDUCE_INLINE void reduce_rows(Lanes<typename State::Word>& lanes, int first_lane, int width,
                               const Rows& rows, int64_t count) {
  if (width <= State::kLanes) return reduce_thin_rows<State>(lanes, first_lane, width, rows, count);
  if constexpr (std::is_same_v<State, BareSums<float>>) {
    reduce_wide_rows<State>(lanes, first_lane, width, rows, count);
  } else {
    call_wide_rows<State>(lanes, first_lane, width, Rows(rows), count);
  }
}

// Does the work of reduce_rows() for rows of a fixed width that lie back to back. The lanes stay in
// registers, and memory is read in order.
template <class State, int kWidth, class T>
REDUCE_INLINE void reduce_packed_rows(Lanes<typename State::Word>& lanes, const T* data,
                                      int64_t count) {
  constexpr int kLanes = State::kLanes;
  State states[kWidth / kLanes] = {};
  for (int64_t row = 0; row + 2 <= count; row += 2) {
    const T* first = data + row * kWidth;
#pragma GCC unroll 16
    for (size_t at = 0; at < size_t{2} * kWidth; at += kCacheLineBytes / sizeof(T))
      __builtin_prefetch(first + at + kPrefetchBytes / sizeof(T));
#pragma GCC unroll 24
    for (int lane = 0; lane < kWidth; lane += kLanes) {
      const typename State::Terms terms[] = {load<kLanes>(first + lane),
                                             load<kLanes>(first + kWidth + lane)};
      accumulate(states[lane / kLanes], terms);
    }
  }
#pragma GCC unroll 24
  for (int lane = 0; lane < kWidth; lane += kLanes) write_state(lanes, lane, states[lane / kLanes]);
  if (count % 2 == 0) return;
#pragma GCC unroll 1
  for (int lane = 0; lane < kWidth; lane += kLanes) {
    const State last = State::of(load<kLanes>(data + (count - 1) * kWidth + lane));
    write_state(lanes, lane, merged(read_state<State>(lanes, lane), last));
  }
}

// Reduces `count` consecutive elements into a single lane.
template <class State, class T>
REDUCE_INLINE void reduce_consecutive(Lanes<typename State::Word>& lanes, int lane, const T* data,
                                      int64_t count) {
  using Word = typename State::Word;
  constexpr int kLanes = State::kLanes;
  const auto left = static_cast<int>(count & (kLanes - 1));
  State state{};
  if (left != 0) {
    state = State::of(load_first<kLanes>(data + count - left, left));
    for (auto& field : state.field) field = first_lanes<Word, kLanes>(left) ? field : 0;
  }
  add_in_registers(state, VectorRows<T, kLanes>{data}, count / kLanes, Whole{});
#pragma GCC unroll 2
  for (int f = 0; f < State::kFields; ++f) lanes.field[f][lane] = across<State>(state.field[f]);
}

}  // namespace reduce::cpu::REDUCE_SET
