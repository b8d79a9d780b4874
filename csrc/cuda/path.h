// The ways in which a job can run on a GPU. docs/architecture.md has tables of them.
#pragma once

#include "cuda/policy.h"
#include "exact/formats.h"

namespace reduce::cuda {

enum class Route : uint8_t {
  kNone,
  // The pre-passes. All but the first turn the job into another job, which gets its own plan.
  kCheckLists,
  kMarkRows,
  kSort,
  kLoneRows,
  // The routes that reduce. The first four are "the segmented routes", which have thread groups.
  kSegmented,
  kSegmentedExtremes,
  kCovariance,
  kCenter,
  kFixedPoint,
  kSharedScatter,
  kAtomicScatter,
  kMode,
};

// How the threads of the segmented and fixed-point routes load their terms.
enum class LoaderKind : uint8_t {
  kNone,
  kGeneral,         // any job that is not N-d
  kWeighted,        // narrow values and narrow weights, multiplied only as they are added
  kPoints,          // up to three columns of float values
  kCenteredPoints,  // up to three narrow columns, for all their products about a center
  kPacked,          // rows that lie back to back, as one run of 16-byte vectors
  kGathered,        // aligned vectors of segments, through a gather or with weights
  kStrided,         // one column of a strided view
  kStridedVec4,     // four aligned columns of a strided view
  kNdGeneral,       // a value of any type, in an N-d layout of any size
  kNdScalar,        // a float value, in an N-d layout whose offsets fit 32 bits
  kNdRows,          // as kNdScalar, with 16 bytes of adjacent rows in one load
  kNdVec2,          // as kNdScalar, with two adjacent outputs in one load
  kNdVec4,          // as kNdScalar, with four adjacent outputs in one load
};

constexpr bool is_nd(LoaderKind loader) { return loader >= LoaderKind::kNdGeneral; }

// How far the threads that share an output extend, and so how their totals merge.
enum class Scope : uint8_t { kNone, kWarp, kBlock, kCluster, kGrid, kMeeting };

// A route, with its loader and its scope where the route has a choice of those.
struct alignas(4) Path {
  Route route = Route::kNone;
  LoaderKind loader = LoaderKind::kNone;
  Scope scope = Scope::kNone;

  explicit operator bool() const { return route != Route::kNone; }
};

// What one thread loads in one step. The plan and the loaders both take their sizes from here.
struct LoaderShape {
  int columns = 1;
  int loads = 8;
  int rows_per_load = 1;
  int registers = kRegistersFor1024;
};

// The shape of a loader of the segmented route, for values of `bytes` bytes each.
constexpr LoaderShape shape_of(LoaderKind loader, int bytes) {
  const auto narrow_or_wide = [&](int registers) {
    return bytes < 8 ? registers : kRegistersFor1024;
  };
  switch (loader) {
    case LoaderKind::kGathered:
      return {4, 4};
    case LoaderKind::kStrided:
      return {1, 8, 1, narrow_or_wide(kRegistersFor1536)};
    case LoaderKind::kStridedVec4:
      return {4, 4, 1, kRegistersFor1280};
    case LoaderKind::kNdGeneral:
      return {1, 4};
    case LoaderKind::kNdScalar:
      return {1, 8, 1, narrow_or_wide(kRegistersFor1280)};
    case LoaderKind::kNdRows:
      return {1, 4, 16 / bytes, narrow_or_wide(kRegistersFor1536)};
    case LoaderKind::kNdVec2:
      return {2, bytes == 8 ? 4 : 8, 1, narrow_or_wide(kRegistersFor1280)};
    case LoaderKind::kNdVec4:
      return {4, bytes == 4 ? 4 : 8};
    default:
      return {};
  }
}

// A thread of the segmented extremes route takes the eight columns of one byte of ties.
constexpr LoaderShape extremes_shape(int bytes) { return {8, 8 / bytes}; }

// A thread of the covariance or the center route takes whole points.
constexpr LoaderShape covariance_shape() { return {kPointColumns, 8}; }
constexpr LoaderShape center_shape(int bytes) { return {kPointColumns, bytes == 8 ? 3 : 6}; }

}  // namespace reduce::cuda
