// Groups and rows that no single stride steps through, as in a sum over several dimensions.
#pragma once

#include "exact/portability.h"

namespace reduce {

struct Axis {
  int64_t size = 1;
  int64_t stride = 0;
};

// Numbers run along the first axis, then the second, and so on. There is at least one.
struct Axes {
  static constexpr int kMost = 8;
  int count = 1;
  Axis axis[kMost];

  // Adds a slower axis, as part of the last one if it continues that. False if there is no room.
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
    for (const Axis& own : *this) product *= own.size;
    return product;
  }

  int64_t offset_of(int64_t number) const {
    int64_t offset = 0;
    for (int k = 0; k + 1 < count; number /= axis[k++].size)
      offset += number % axis[k].size * axis[k].stride;
    return offset + number * axis[count - 1].stride;
  }
};

// Row r of output n lies at outputs.offset_of(n) + rows.offset_of(r), with n = group * columns +
// column. A job has one column, or those of the outputs' first axis.
struct NdLayout {
  Axes outputs;
  Axes rows;
};

}  // namespace reduce
