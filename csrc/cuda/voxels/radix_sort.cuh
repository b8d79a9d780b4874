#pragma once

#include <cub/util_type.cuh>

#include "cuda/backend.h"

namespace reduce::cuda {

// By the lowest `bits` of the keys. It is slow to compile, so group.cu holds the types that
// with_sort_types() gives.
template <class Key, class Row>
void sort_stably(Context& context, cub::DoubleBuffer<Key>& keys, cub::DoubleBuffer<Row>& rows,
                 int64_t count, int bits);

}  // namespace reduce::cuda
