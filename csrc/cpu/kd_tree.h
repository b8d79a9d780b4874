// The CPU's search tree; see neighborhoods/tree.h. Every leaf but the last has 32 entries. A node
// of level 0 has 32 leaves as its children, a node of level 1 has 32 nodes of level 0, and so on.
// So the tree needs no pointers. cpu/kd_order.h orders the entries so that, within a cloud, the
// boxes of siblings do not overlap.
#pragma once

#include <memory>

#include "neighborhoods/tree.h"

namespace reduce::cpu {

inline constexpr int kMaxLevels = 6;
static_assert(kMaxSearchRows <= int64_t{kFanout} << (kMaxLevels * kFanoutLog2));

// A child of a node of `level` has 2 to this power places.
inline int child_size_log2(int level) { return kFanoutLog2 * (level + 1); }

// The next two functions need at least one place. These are the children at `level` that hold any
// of the places. Children are numbered through their whole level.
inline Range children_at(int level, Range places) {
  return {places.begin >> child_size_log2(level), ((places.end - 1) >> child_size_log2(level)) + 1};
}

// The lowest level at which one node holds all the places.
inline int root_level(Range places) {
  return max((bit_width((places.begin ^ (places.end - 1)) | 1) - 1) / kFanoutLog2 - 1, 0);
}

// The coordinates of a leaf's entries, laid out for vectors. Lanes past the last entry hold NaN.
template <class Real>
struct alignas(64) Leaf {
  Real at[kAxes][kFanout];
};

// The boxes of a node's children, laid out for vectors. Lanes past the last child hold empty boxes.
template <class Real>
struct alignas(64) Node {
  Real low[kAxes][kFanout];
  Real high[kAxes][kFanout];
  int tie_winner[kFanout];

  Box<Real> box(int lane) const {
    return {{low[0][lane], low[1][lane], low[2][lane]},
            {high[0][lane], high[1][lane], high[2][lane]},
            tie_winner[lane]};
  }

  void set_box(int lane, const Box<Real>& box) {
    for (int axis = 0; axis < kAxes; ++axis) {
      low[axis][lane] = box.low[axis];
      high[axis][lane] = box.high[axis];
    }
    tie_winner[lane] = box.tie_winner;
  }
};

template <class Real>
struct KdTree {
  std::unique_ptr<Entry<Real>[]> entries;
  std::unique_ptr<Leaf<Real>[]> leaves;
  std::unique_ptr<Node<Real>[]> nodes[kMaxLevels];  // by level
};

}  // namespace reduce::cpu
