// The last step of `normals`: from the covariance of a point's neighbours to the point's normal and
// curvature. autograd/normals.cpp takes the same steps with differentiable operators.
#pragma once

#include "neighborhoods/eigh.h"
#include "neighborhoods/search.h"

namespace reduce {

// The scale of a covariance changes neither result, so its divisor is free. With this correction, a
// point with fewer than three neighbours gets a matrix of NaN, and so NaN results.
inline constexpr int kNormalsCorrection = 2;

// The work for one chunk of points. See NeighborClouds.
struct Normals {
  const double* covariances = nullptr;  // [slots, 3, 3]
  const int* rows = nullptr;
  int slots = 0;
  PointSet points;
  PointSet viewpoints;  // one for each point, if its values are given
  DType dtype = DType::kFloat32;
  void* normals = nullptr;
  void* curvatures = nullptr;

  REDUCE_INLINE void store(int slot) const {
    const double* m = covariances + int64_t{slot} * kAxes * kAxes;
    const auto [pair] = eigenpairs_of({m[0], m[3], m[4], m[6], m[7], m[8]}, kAxes);
    const int row = rows[slot];
    // Rounding can leave the least eigenvalue of a flat patch just below zero.
    const double least = pair[0].value < 0 ? 0 : pair[0].value + 0.0;
    const double total = least + pair[1].value + pair[2].value;
    store_as(dtype, curvatures, row, round_to(total == 0 ? 0 : least / total, dtype));

    const OrientedVector oriented(pair[0].vector, DType::kFloat64);
    const auto component = [&](int axis) { return std::bit_cast<double>(oriented.bits[axis]); };
    Vector3 normal{component(0), component(1), component(2)};
    if (viewpoints.values) {
      const auto sight = [&](int axis) { return viewpoints.at(row, axis) - points.at(row, axis); };
      if (normal.dot({sight(0), sight(1), sight(2)}) < 0) normal = normal.times(-1);
    }
    for (int axis = 0; axis < kAxes; ++axis)
      store_as(dtype, normals, int64_t{row} * kAxes + axis, round_to(normal[axis] + 0.0, dtype));
  }
};

}  // namespace reduce
