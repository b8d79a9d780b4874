// The operators' kernels. Each one checks its arguments and serves CPU, CUDA and meta tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>
#include <tuple>

namespace reduce {

using at::ScalarType;
using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using OptionalScalar = std::optional<at::Scalar>;
using OptionalType = std::optional<ScalarType>;
using TensorPair = std::tuple<Tensor, Tensor>;

// Of [batch..., N, C] or [N].
inline int64_t row_dim(const Tensor& points) { return std::max<int64_t>(points.dim() - 2, 0); }

inline bool is_given(const OptionalTensor& tensor) { return tensor && tensor->defined(); }

namespace ops {

Tensor sum(const Tensor& x, OptionalType dtype);

Tensor mean(const Tensor& points, const OptionalTensor& lengths, const OptionalTensor& mask,
            const OptionalTensor& weights, bool skip_nonfinite, bool keepdim,
            const OptionalScalar& fill, OptionalType dtype);

TensorPair bounds(const Tensor& points, const OptionalTensor& lengths, const OptionalTensor& mask,
                  bool skip_nonfinite, bool keepdim, const OptionalScalar& fill);

TensorPair covariance(const Tensor& points, const OptionalTensor& lengths,
                      const OptionalTensor& mask, bool skip_nonfinite, int64_t correction,
                      OptionalType dtype);

Tensor partial(const Tensor& points, const OptionalTensor& lengths, const OptionalTensor& mask,
               bool skip_nonfinite);

Tensor finish(const Tensor& state, std::string_view reduce, ScalarType dtype);

Tensor segment(const Tensor& x, const Tensor& ptr, std::string_view reduce,
               const OptionalTensor& order, const at::Scalar& fill, OptionalType dtype);

Tensor scatter(const Tensor& x, const Tensor& index, c10::SymInt num_groups,
               std::string_view reduce, const at::Scalar& fill, OptionalType dtype);

// Where `values` equal their minimum or maximum `end`, of the same rank. A NaN is both, and the
// zeros tie.
Tensor ties(const Tensor& values, const Tensor& end);

std::tuple<Tensor, Tensor, Tensor, Tensor> voxelize(const Tensor& points, at::ArrayRef<double> size,
                                                    const OptionalTensor& batch,
                                                    const OptionalTensor& origin);

// For voxelize's fake kernel, which is in Python because its shapes depend on the data.
void check_voxelize(const Tensor& points, at::ArrayRef<double> size, const OptionalTensor& batch,
                    const OptionalTensor& origin);

// The name of the CPU instruction set in use.
std::string instruction_set();

}  // namespace ops
}  // namespace reduce
