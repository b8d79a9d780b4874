// The list of all elementwise operations. A backend calls an operation's
// `apply<kCount>(member, first)` once for each tile of each member, in any order and from any
// thread. The tile is the `kCount` columns from `first` on.
#pragma once

#include <variant>

#include "elementwise/formulas.h"
#include "elementwise/indexing.h"
#include "elementwise/nearest.h"
#include "elementwise/weight_terms.h"
#include "elementwise/whole_rows.h"

namespace reduce {

using ElementwiseOp =
    std::variant<Store<Spread, float>, Store<Spread, double>, Store<SpreadBoth, float>,
                 Store<SpreadBoth, double>, Store<Products, float>, Store<Products, double>,
                 Store<SoftmaxStep, float>, Store<SoftmaxStep, double>, Store<Rescale, float>,
                 Store<Rescale, double>, Store<Transform, double>, Store<Quadratic, double>,
                 Store<SquaredDistance, double>, CopyRows<uint8_t>, CopyRows<uint16_t>,
                 CopyRows<uint32_t>, CopyRows<uint64_t>, MarkKept, Transpose, WeightTerms,
                 BreakTies>;

template <class T, class... Others>
inline constexpr bool kIsOneOf = (std::is_same_v<T, Others> || ...);

// Whether an operation takes tiles of several columns. The operations named here take only single
// columns.
template <class Op>
inline constexpr bool kTakesTiles =
    !kIsOneOf<Op, Store<Quadratic, double>, Store<SquaredDistance, double>, MarkKept, Transpose,
              WeightTerms, BreakTies>;

// Whether an operation stores a formula that works element by element, so that the CPU can apply it
// to a block of members at a time.
template <class Op>
inline constexpr bool kTakesMemberBlocks = requires(Op op) { op.formula; } && kTakesTiles<Op> &&
                                           !std::is_same_v<Op, Store<Transform, double>>;

}  // namespace reduce
