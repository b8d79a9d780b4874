// The arguments that the rules for clouds save, and their conversion to the shapes that the private
// operators take.
#pragma once

#include <numeric>

#include "autograd/linear.h"

namespace reduce::autograd {

inline constexpr Operator<ops::kept> kKept{"reduce::_kept"};

// Returns the dimensions of `full`, starting with those along which `shape` is broadcast, and the
// number of such broadcast dimensions.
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

// The arguments of an operator on clouds, as a field of its rule.
struct CloudArguments {
  Input points;
  OptionalTensor lengths;
  OptionalTensor mask;
  bool skip_nonfinite = false;
  bool keepdim = false;
  Tensor point_values;

  auto fields() { return std::tie(points, lengths, mask, skip_nonfinite, keepdim, point_values); }
};

enum class NeedsPoints : bool { kNo, kYes };

// Adds the points' values to `arguments` if the rule needs them. With skip_nonfinite every rule
// does, since the values tell which points are kept.
inline CloudArguments saving(CloudArguments arguments, NeedsPoints needs_points) {
  if (needs_points == NeedsPoints::kYes || arguments.skip_nonfinite)
    arguments.point_values = arguments.points.argument;
  return arguments;
}

class CloudCall {
 public:
  // `like` is any tensor on the points' device.
  CloudCall(const CloudArguments& arguments, const Tensor& like)
      : shape(arguments.points.shape), is_flat_(shape.size() == 1), keepdim_(arguments.keepdim) {
    if (is_flat_) shape.emplace_back(1);
    points = as_cloud(arguments.point_values);
    if (arguments.skip_nonfinite || arguments.lengths) {
      const Tensor stand_in = points.defined() ? points : like.new_empty({}).expand_symint(shape);
      mask = kKept(stand_in.detach(), arguments.lengths, arguments.mask, arguments.skip_nonfinite);
    } else if (arguments.mask) {
      mask = for_each_row(*arguments.mask);
    }
  }

  Shape shape;  // [..., N, C]
  Tensor points;
  OptionalTensor mask;  // [..., N], or none if every point is kept

  Linear sum() const { return {ops::by_mask(mask)}; }
  Linear mean() const { return {.lists = ops::by_mask(mask), .mean = true}; }

  c10::SymIntArrayRef rows_shape() const { return {shape.data(), shape.size() - 1}; }
  Tensor for_each_row(const Tensor& tensor) const {
    return tensor.defined() ? tensor.expand_symint(rows_shape()) : tensor;
  }

  // Divides `x`, [..., C], by the number of kept points in each cloud. An empty cloud gives 0.
  Tensor over_count(const Tensor& x, ScalarType type) const {
    if (mask) return divided(x, mask->sum(-1, /*keepdim=*/true), type);
    return kQuotient(x, std::nullopt, rows_shape().back(), type);
  }

  // `backward(type)` must return the gradient of the points, and a gradient in `type` for each
  // row's weight. This function calls it, and then sums the weights' gradient exactly over the
  // dimensions along which the weights were broadcast.
  template <class Backward>
  Tensors with_summed_weights(const Input& weights, const Backward& backward) const {
    if (!weights.is_wanted) return backward(std::nullopt);
    const auto [dims, broadcast] = broadcast_dims_first(weights.shape, rows_shape());
    if (broadcast == 0) return backward(weights.type);
    Tensors results = backward(at::kDouble);
    const Tensor entries = results[1].permute(dims);
    const Tensor rows =
        entries.reshape_symint({c10::multiply_integers(entries.sym_sizes().slice(0, broadcast)),
                                c10::multiply_integers(weights.shape)});
    results[1] = Linear{ops::by_mask(std::nullopt)}
                     .collect(rows, weights.type)
                     .reshape_symint(weights.shape);
    return results;
  }

  // The next four functions return an undefined tensor unchanged.

  // Points of shape [N] get a column dimension from as_cloud(), and lose it again in as_points().
  Tensor as_cloud(const Tensor& tensor) const {
    return is_flat_ && tensor.defined() ? tensor.unsqueeze(-1) : tensor;
  }
  Tensor as_points(const Tensor& cloud) const {
    return is_flat_ && cloud.defined() ? cloud.squeeze(-1) : cloud;
  }

  // as_groups() reshapes a result of the operator to [..., C], and as_result() is its inverse.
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
