// What the rules for clouds save, and their tensors in the shapes that the private operators take.
#pragma once

#include "autograd/linear.h"

namespace reduce::autograd {

inline constexpr Operator<ops::kept> kKept{"reduce::_kept"};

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
                        const OptionalTensor& first = {}, const OptionalTensor& second = {}) {
    const bool keeps_points = needs_points || choice.skip_nonfinite;
    attach(rule, inputs, outputs,
           {keeps_points ? inputs[0] : std::nullopt, choice.lengths, choice.mask, first, second},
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
