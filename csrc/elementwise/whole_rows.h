// The formulas in which each result depends on a whole row of values. They work in float64.
#pragma once

#include "elementwise/packs.h"

namespace reduce {

// The inputs that both gradients of a covariance read: the values, and a center, a matrix and a
// shift for each group. A row's "offsets" are its values less its group's center. All the arrays
// but `values` are contiguous.
struct Moments {
  OfRows values;
  int64_t columns = 0;
  const double* centers = nullptr;
  const double* matrices = nullptr;
  const double* shifts = nullptr;

  // Calls `visit(k, offset)` for each column k in turn.
  REDUCE_CALLS_EITHER_SIDE
  template <class Visit>
  REDUCE_INLINE void for_each_offset(const Member& member, const Visit& visit) const {
    const double* center = centers + member.group * columns;
    if (columns == 3) {
      const auto point = Tile<double, 3>{member, 0}.load(values);
      for (int k = 0; k < 3; ++k) visit(k, point[k] - center[k]);
    } else {
      for (int64_t k = 0; k < columns; ++k)
        visit(k, Tile<double, 1>{member, k}.load(values)[0] - center[k]);
    }
  }
};

// The gradient of a covariance with respect to its rows:
// `weight * (offsets @ (matrix + matrixᵀ) + shift)`. The result has the columns from `first_column`
// on.
struct Transform : Moments {
  OfRows weights;
  int64_t first_column = 0;

  template <class Tile>
  REDUCE_INLINE auto operator()(const Tile& tile) const {
    using Values = Pack<double, Tile::kCount>;
    const int64_t start = tile.member.group * columns;
    const int64_t first = first_column + tile.first;
    Values total = shifts != nullptr ? Values::load(shifts + start + first, 1) : Values{};
    const double* matrix = matrices + start * columns;
    for_each_offset(tile.member, [&](int64_t k, double offset) REDUCE_INLINE_LAMBDA {
      total = Values::of([&](int i) REDUCE_INLINE_LAMBDA {
        const int64_t column = first + i;
        return total[i] + offset * (matrix[k * columns + column] + matrix[column * columns + k]);
      });
    });
    if (!weights) return total;
    const double weight = reduce::Tile<double, 1>{tile.member, 0}.load(weights)[0];
    return Values::of([&](int i) REDUCE_INLINE_LAMBDA { return weight * total[i]; });
  }
};

// The gradient of a covariance with respect to its weights:
// `offsets · (matrix @ offsets + shift) + constant`. The result has one column.
struct Quadratic : Moments {
  const double* constants = nullptr;

  REDUCE_INLINE Pack<double, 1> operator()(const Tile<double, 1>& tile) const {
    const int64_t start = tile.member.group * columns;
    double total = constants != nullptr ? constants[tile.member.group] : 0;
    for_each_offset(tile.member, [&](int64_t row, double left) REDUCE_INLINE_LAMBDA {
      double factor = shifts != nullptr ? shifts[start + row] : 0;
      for_each_offset(tile.member, [&](int64_t k, double right) REDUCE_INLINE_LAMBDA {
        factor += matrices[(start + row) * columns + k] * right;
      });
      total += left * factor;
    });
    return {{total}};
  }
};

// The squared distance of a row from its group's center, with the squares added in column order.
// The result has one column.
struct SquaredDistance {
  Operand values;  // of any type
  int64_t columns = 0;
  const double* centers = nullptr;

  REDUCE_INLINE Pack<double, 1> operator()(const Tile<double, 1>& tile) const {
    double total = 0;
    for (int64_t k = 0; k < columns; ++k) {
      const double offset =
          values.at(0, tile.member.row, k) - centers[tile.member.group * columns + k];
      total += offset * offset;
    }
    return {{total}};
  }
};

}  // namespace reduce
