// What one vector of lanes keeps. In each kind, zeros are the empty state.
#pragma once

#include "cpu/simd/vectors.h"

namespace reduce::cpu::REDUCE_SET {

template <class T, class WordType, int kPartCount>
struct LaneVector {
  using Element = T;
  using Word = WordType;
  static constexpr int kParts = kPartCount;
  static constexpr int kLanes = kVectorBytes / sizeof(Word);
  using Terms = Raw<T, kLanes>;
  using Words = Vector<Word, kLanes>;

  Words part[kParts];

  // For one part of two states. Most kinds add.
  template <class V>
  static REDUCE_INLINE V combine(V a, V b) {
    return a + b;
  }
};

// Sums that are of use only if is_exact() says so. A float64 term is cut into two halves, which
// leaves each sum 26 spare bits; float32 terms leave 29. A float64 term that is not finite gives
// a NaN tail.
template <class T>
struct BareSums : LaneVector<T, double, sizeof(T) == 8 ? 2 : 1> {
  static REDUCE_INLINE BareSums of(Raw<T, kDoubles> terms) {
    const Doubles values = to_doubles<T>(terms);
    if constexpr (sizeof(T) == 8) {
      const auto leading = Doubles(Vector<int64_t, kDoubles>(values) & -(int64_t{1} << 27));
      return {{{leading, values - leading}}};
    } else {
      return {{{values}}};
    }
  }
};

template <class T>
struct RoughSums : LaneVector<T, double, 2> {
  static REDUCE_INLINE RoughSums of(Raw<T, kDoubles> terms) {
    const Doubles values = to_doubles<T>(terms);
    return {{{values, sizes_of(values)}}};
  }
};

// Extremes of key_of().
template <class T>
struct ExtremeKeys : LaneVector<T, BitsOf<T>, 2> {
  using Base = LaneVector<T, BitsOf<T>, 2>;

  static REDUCE_INLINE ExtremeKeys of(typename Base::Terms terms) {
    using Keys = typename Base::Words;
    using Signed = Vector<std::make_signed_t<BitsOf<T>>, Base::kLanes>;
    const auto bits = Signed(as_reals<T, Base::kLanes>(terms));
    const Keys keys = Keys(bits) ^ (Keys(bits < 0) | BitsOf<T>{1} << (8 * sizeof(BitsOf<T>) - 1));
    return {{{~keys, keys}}};
  }

  template <class V>
  static REDUCE_INLINE V combine(V a, V b) {
    return a < b ? b : a;
  }
};

// Estimate::add() with no branch. It takes seven times the operations of a bare sum.
template <class T>
struct Estimates : LaneVector<T, double, 3> {
  REDUCE_INLINE void add(Raw<T, kDoubles> terms) {
    auto& [leading, trailing, error] = this->part;
    const PairOf<Doubles> first = two_sum(leading, to_doubles<T>(terms));
    const PairOf<Doubles> second = two_sum(trailing, first.low);
    leading = first.high;
    trailing = second.high;
    error += sizes_of(second.low);
  }
};

template <class State>
REDUCE_INLINE State merged(State a, const State& b) {
#pragma GCC unroll 2
  for (int p = 0; p < State::kParts; ++p) a.part[p] = State::combine(a.part[p], b.part[p]);
  return a;
}

// A tree, so that a step waits for one addition only.
template <class State, int kRows>
REDUCE_INLINE State state_of(const typename State::Terms* terms) {
  if constexpr (kRows == 1) {
    return State::of(terms[0]);
  } else {
    return merged(state_of<State, kRows / 2>(terms), state_of<State, kRows / 2>(terms + kRows / 2));
  }
}

template <class State, int kRows>
REDUCE_INLINE void accumulate(State& state, const typename State::Terms (&terms)[kRows]) {
  if constexpr (requires { state.add(terms[0]); }) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) state.add(terms[row]);
  } else {
    state = merged(state, state_of<State, kRows>(terms));
  }
}

// Combines the lanes of one part.
template <class State, int kCount = State::kLanes>
REDUCE_INLINE typename State::Word across(Vector<typename State::Word, kCount> words) {
  if constexpr (kCount == 2) {
    return State::combine(words[0], words[1]);
  } else {
    Vector<typename State::Word, kCount / 2> halves[2];
    memcpy(halves, &words, sizeof words);
    return across<State, kCount / 2>(State::combine(halves[0], halves[1]));
  }
}

template <class State>
REDUCE_INLINE State read_state(const Lanes<typename State::Word>& lanes, int64_t lane) {
  State state;
#pragma GCC unroll 3
  for (int p = 0; p < State::kParts; ++p) state.part[p] = load<State::kLanes>(lanes.part[p] + lane);
  return state;
}

template <class State>
REDUCE_INLINE void write_state(Lanes<typename State::Word>& lanes, int64_t lane,
                               const State& state) {
#pragma GCC unroll 3
  for (int p = 0; p < State::kParts; ++p) store(lanes.part[p] + lane, state.part[p]);
}

}  // namespace reduce::cpu::REDUCE_SET
