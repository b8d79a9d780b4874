// What the rules for clouds save, and their tensors in the shapes that the private operators take.
#pragma once

#include <numeric>

#include "autograd/linear.h"

namespace reduce::autograd {

inline constexpr Operator<ops::kept> kKept{"reduce::_kept"};

// The dimensions of `full` that `shape` is broadcast along, then the others.
inline std::pair<c10::DimVector, int64_t> broadcast_dims_first(c10::SymIntArrayRef shape,
                                                               c10::SymIntArrayRef full) {
  const size_t missing = full.size() - shape.size();
  c10::DimVector dims(full.size());
  std::iota(dims.begin(), dims.end(), 0);
  const auto* end = std::stable_partition(dims.begin(), dims.end(), [&](size_t d) {
    return d < missing || (TORCH_GUARD_OR_FALSE(shape[d - missing].sym_eq(1)) &&
                           !TORCH_GUARD_OR_FALSE(full[d].sym_eq(1)));
  });
  const int64_t count = end - dims.begin();
  return {dims, count};
}

class CloudCall {
 public:
  // The first input is the points. They are saved first, if they are needed, and the rule's `own`
  // tensors from kTensors on.
  static constexpr size_t kTensors = 3;

  struct Choice {
    const OptionalTensor& lengths;
    const OptionalTensor& mask;
    bool skip_nonfinite;
    bool keepdim = false;
    int64_t correction = 0;
  };

  static void attach_to(const Rule& rule, at::ArrayRef<OptionalTensor> inputs,
                        const Tensors& outputs, const Choice& choice, bool needs_points,
                        const OptionalTensor& first = {}, const OptionalTensor& second = {},
                        const OptionalTensor& third = {}) {
    const bool keeps_points = needs_points || choice.skip_nonfinite;
    attach(rule, inputs, outputs,
           {keeps_points ? inputs[0] : std::nullopt, choice.lengths, choice.mask, first, second,
            third},
           {choice.skip_nonfinite ? 1 : 0, choice.keepdim ? 1 : 0, choice.correction});
  }

  // `like` is on the points' device.
  CloudCall(const Saved& saved, const Tensor& like)
      : shape(saved.shapes[0]), is_flat_(shape.size() == 1), keepdim_(saved.options[1] != 0) {
    if (is_flat_) shape.emplace_back(1);
    points = as_cloud(saved.tensors[0]);
    const bool skip_nonfinite = saved.options[0] != 0;
    if (skip_nonfinite || saved.given(1)) {
      const Tensor stand_in = points.defined() ? points : like.new_empty({}).expand_symint(shape);
      mask = kKept->call(stand_in.detach(), saved.given(1), saved.given(2), skip_nonfinite);
    } else if (saved.given(2)) {
      mask = for_each_row(saved.tensors[2]);
    }
  }

  std::vector<c10::SymInt> shape;  // [..., N, C]
  Tensor points;
  OptionalTensor mask;  // [..., N], unless every point is kept

  Linear sum() const { return {ops::by_mask(mask)}; }
  Linear mean() const { return {.lists = ops::by_mask(mask), .mean = true}; }

  c10::SymIntArrayRef rows_shape() const { return {shape.data(), shape.size() - 1}; }
  Tensor for_each_row(const Tensor& tensor) const {
    return tensor.defined() ? tensor.expand_symint(rows_shape()) : tensor;
  }

  // [..., C] over the points that are kept, or 0.
  Tensor over_count(const Tensor& x, ScalarType type) const {
    if (mask) return divided(x, mask->sum(-1, /*keepdim=*/true), type);
    return kQuotient->call(x, std::nullopt, rows_shape().back(), type);
  }

  // `backward(type)` gives the gradients of the points and of a weight for each row, the second in
  // that type. This adds those up exactly where the weights, the second input, were broadcast.
  template <class Backward>
  Tensors with_summed_weights(const Saved& saved, const Backward& backward) const {
    if (!saved.wanted[1]) return backward(std::nullopt);
    const auto [dims, broadcast] = broadcast_dims_first(saved.shapes[1], rows_shape());
    if (broadcast == 0) return backward(saved.types[1]);
    Tensors results = backward(at::kDouble);
    const Tensor entries = results[1].permute(dims);
    const Tensor rows =
        entries.reshape_symint({c10::multiply_integers(entries.sym_sizes().slice(0, broadcast)),
                                c10::multiply_integers(saved.shapes[1])});
    results[1] = Linear{ops::by_mask(std::nullopt)}
                     .collect(rows, saved.types[1])
                     .reshape_symint(saved.shapes[1]);
    return results;
  }

  // Each of these four leaves an undefined tensor so.

  Tensor as_cloud(const Tensor& own) const {
    return is_flat_ && own.defined() ? own.unsqueeze(-1) : own;
  }
  Tensor as_points(const Tensor& cloud) const {
    return is_flat_ && cloud.defined() ? cloud.squeeze(-1) : cloud;
  }

  // As [..., C].
  Tensor as_groups(const Tensor& result) const {
    return keepdim_ && result.defined() ? as_cloud(result).squeeze(-2) : as_cloud(result);
  }

  Tensor as_result(const Tensor& groups) const {
    return as_points(keepdim_ && groups.defined() ? groups.unsqueeze(-2) : groups);
  }

 private:
  bool is_flat_;
  bool keepdim_;
};

}  // namespace reduce::autograd
