// The layout of an N-d job, whose groups or rows no single stride steps through, as in a sum over
// several dimensions.
#pragma once

#include "exact/portability.h"

namespace reduce {

struct Axis {
  int64_t size = 1;
  int64_t stride = 0;
};

// One or more axes. Their elements are numbered with the first axis varying fastest.
struct Axes {
  static constexpr int kMost = 8;
  int count = 1;
  Axis axis[kMost];

  // Adds an axis that varies more slowly than the others. If it continues the last axis in memory,
  // the two are merged. Returns false if there is no room.
  bool append(Axis next) {
    Axis& last = axis[count - 1];
    if (next.size == 1) return true;
    if (last.size == 1) {
      last = next;
    } else if (next.stride == last.size * last.stride) {
      last.size *= next.size;
    } else {
      if (count == kMost) return false;
      axis[count++] = next;
    }
    return true;
  }

  const Axis* begin() const { return axis; }
  const Axis* end() const { return axis + count; }

  int64_t size() const {
    int64_t product = 1;
    for (const Axis& factor : *this) product *= factor.size;
    return product;
  }

  int64_t offset_of(int64_t number) const {
    int64_t offset = 0;
    for (int k = 0; k + 1 < count; number /= axis[k++].size)
      offset += number % axis[k].size * axis[k].stride;
    return offset + number * axis[count - 1].stride;
  }
};

// Row r of output n lies at offset `outputs.offset_of(n) + rows.offset_of(r)`, where
// `n = group * columns + column`. The job has either one column, or a column for each element of
// the first axis of `outputs`.
struct NdLayout {
  Axes outputs;
  Axes rows;
};

}  // namespace reduce
