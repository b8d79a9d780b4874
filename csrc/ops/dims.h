// The `dim` argument of sum and mean.
#pragma once

#include "ops/checks.h"

namespace reduce::ops {

// Which dimensions of a tensor are reduced.
class Dims {
 public:
  // Without `dim`, all dimensions are reduced. As in torch, a 0-d tensor accepts 0 and -1.
  Dims(const Checks& checks, at::OptionalIntArrayRef dim)
      : is_reduced_(std::max<int64_t>(checks.input().dim(), 1), dim ? 0 : 1) {
    const auto rank = static_cast<int64_t>(is_reduced_.size());
    checks.require(!dim || !dim->empty(), "dim must name a dimension, but is empty");
    for (const int64_t given : dim.value_or(at::IntArrayRef())) {
      checks.require(-rank <= given && given < rank, "dim must lie in ", -rank, "..", rank - 1,
                     " for shape ", checks.input().sym_sizes(), ", but has ", given);
      const int64_t d = given < 0 ? given + rank : given;
      checks.require(!has(d), "dim must name each dimension once, but is ", *dim);
      is_reduced_[d] = 1;
    }
    is_reduced_.resize(checks.input().dim());
  }

  bool has(size_t d) const { return is_reduced_[d] != 0; }

  // The reduced dimensions, in increasing order.
  c10::DimVector list() const {
    c10::DimVector dims;
    for (int64_t d = 0; d < std::ssize(is_reduced_); ++d) {
      if (has(d)) dims.push_back(d);
    }
    return dims;
  }

  Sizes result_shape(c10::SymIntArrayRef input, bool keepdim) const {
    Sizes shape;
    for (size_t d = 0; d < input.size(); ++d) {
      if (keepdim || !has(d)) shape.push_back(has(d) ? 1 : input[d]);
    }
    return shape;
  }

 private:
  c10::DimVector is_reduced_;
};

// The "sum" or "mean" of checks.input() over `dims`. A reduction of no values gives `fill`.
Tensor reduce_dims(const Checks& checks, const Dims& dims, bool keepdim, std::string_view reduce,
                   ScalarType type, uint64_t fill);

}  // namespace reduce::ops
