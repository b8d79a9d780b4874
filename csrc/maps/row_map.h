// Every map that a device can run. It calls apply<kCount>(member, first) once for each tile of each
// member, in any order and from any thread.
#pragma once

#include <variant>

#include "maps/formulas.h"
#include "maps/indexing.h"

namespace reduce {

using RowMap =
    std::variant<Store<Spread, float>, Store<Spread, double>, Store<SpreadBoth, float>,
                 Store<SpreadBoth, double>, Store<Products, float>, Store<Products, double>,
                 Store<SoftmaxStep, float>, Store<SoftmaxStep, double>, Store<Transform, double>,
                 CopyRows<uint8_t>, CopyRows<uint16_t>, CopyRows<uint32_t>, CopyRows<uint64_t>,
                 MarkKept, Transpose>;

// Those whose formula goes element by element.
template <class Map>
inline constexpr bool kTakesBlocks =
    requires(Map map) { map.formula; } && !std::is_same_v<Map, Store<Transform, double>>;

// Some take only single columns.
template <class Map>
inline constexpr bool kTakesTiles = requires(Map map) { map.template apply<4>(Member{}, 0); };

}  // namespace reduce
