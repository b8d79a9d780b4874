// The running state of one vector of lanes, for each sort of sum and for extremes. A state whose
// fields are all zero has taken no terms.
#pragma once

#include "cpu/simd/vectors.h"

namespace reduce::cpu::REDUCE_SET {

template <class T, class WordType, int kFieldCount>
struct LaneVector {
  using Element = T;
  using Word = WordType;
  static constexpr int kFields = kFieldCount;
  static constexpr int kLanes = kVectorBytes / sizeof(Word);
  using Terms = Raw<T, kLanes>;
  using Words = Vector<Word, kLanes>;

  Words field[kFields];

  // Combines the same field of two states. ExtremeKeys overrides this addition.
  template <class V>
  static REDUCE_INLINE V combine(V a, V b) {
    return a + b;
  }
};

// Sums with no error term. They are exact only if is_exact() says so. A float32 term leaves 29
// spare bits in a float64 sum. A float64 term would leave none, so it is split into its leading 26
// bits and its trailing 27, which leaves each of the two sums at least 26 spare bits. A float64
// term that is not finite makes the trailing sum NaN.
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

// The sum of the terms, and the sum of their magnitudes.
template <class T>
struct RoughSums : LaneVector<T, double, 2> {
  static REDUCE_INLINE RoughSums of(Raw<T, kDoubles> terms) {
    const Doubles values = to_doubles<T>(terms);
    return {{{values, magnitudes_of(values)}}};
  }
};

// The extremes of the values' key_of(), with the same two fields as Extremes.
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

// Compensated sums, as Estimate::add() makes them but with no branch. A term takes seven times as
// many operations as in a bare sum.
template <class T>
struct Estimates : LaneVector<T, double, 3> {
  REDUCE_INLINE void add(Raw<T, kDoubles> terms) {
    auto& [leading, trailing, error] = this->field;
    const PairOf<Doubles> first = two_sum(leading, to_doubles<T>(terms));
    const PairOf<Doubles> second = two_sum(trailing, first.low);
    leading = first.high;
    trailing = second.high;
    error += magnitudes_of(second.low);
  }
};

template <class State>
REDUCE_INLINE State merged(State a, const State& b) {
#pragma GCC unroll 2
  for (int f = 0; f < State::kFields; ++f) a.field[f] = State::combine(a.field[f], b.field[f]);
  return a;
}

// The state of kRows rows alone. The rows are combined in a tree, so that the running state depends
// on only one addition for all of them.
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

// Combines the lanes of one field into a single word.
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
  for (int f = 0; f < State::kFields; ++f)
    state.field[f] = load<State::kLanes>(lanes.field[f] + lane);
  return state;
}

template <class State>
REDUCE_INLINE void write_state(Lanes<typename State::Word>& lanes, int64_t lane,
                               const State& state) {
#pragma GCC unroll 3
  for (int f = 0; f < State::kFields; ++f) store(lanes.field[f] + lane, state.field[f]);
}

}  // namespace reduce::cpu::REDUCE_SET
