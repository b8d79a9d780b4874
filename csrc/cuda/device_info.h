// What the plan knows of a card.
#pragma once

#include <cstddef>

#include "cuda/policy.h"

namespace reduce::cuda {

struct DeviceInfo {
  bool runs_hopper_code;  // or newer code, which has dependent launches and clusters
  bool has_fast_float64;  // half the rate of float32, where most cards have 1/32 or 1/64
  int64_t multiprocessors;
  int64_t threads_per_sm;
  size_t shared_bytes_per_sm;
  size_t reserved_bytes_per_block;
  int64_t l2_bytes;
  // A stream may own only a part of the card. The driver is asked only if a plan wants a cluster.
  int64_t multiprocessors_for_clusters = INT64_MAX;
  // Whether the call may use its stream's memory for meetings. This too is asked only if a plan
  // wants it.
  bool has_meeting = true;

  size_t bytes_for_scatter_block() const {
    return shared_bytes_per_sm / SharedScatterPolicy::kBlocksPerSm - reserved_bytes_per_block;
  }
};

// `device` must be the current one.
DeviceInfo describe_device(int device);

}  // namespace reduce::cuda
