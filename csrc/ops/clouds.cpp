// The operators on [..., N, C] clouds: mean, bounds, covariance, partial and finish.
#include "job/results.h"
#include "ops/call.h"
#include "ops/dims.h"
#include "ops/private_operators.h"

namespace reduce::ops {
namespace {

// The points and the ways to choose among them, checked. Meta tensors get no job.
class Clouds : public Call {
 public:
  Clouds(const Checks& checks, const Tensor& points, const OptionalTensor& lengths,
         const OptionalTensor& mask, bool skip_nonfinite)
      : Call(points.device()), points_(points), row_dim_(row_dim(points)) {
    checks.input_rank(1, "[..., N, C] or [N]");
    if (is_given(lengths)) {
      checks.indices("lengths", *lengths);
      checks.shape("lengths", *lengths, batch_shape());
    }
    if (is_given(mask)) {
      checks.require(mask->scalar_type() == at::kBool, "mask must be bool, but is ",
                     TypeName{mask->scalar_type()});
      checks.broadcasts("mask", *mask, rows_shape());
    }
    if (points.is_meta()) return;
    read_values(points);
    if (is_given(lengths)) {
      const Tensor& list = keep(lengths->contiguous());
      job.list = index_array(list);
      checks.entries("lengths", list, 0, job.rows, "the points in a cloud");
    }
    if (is_given(mask)) job.mask = for_each_row(*mask);
    job.skip_nonfinite = skip_nonfinite && is_float(job.values.kind);
  }

  c10::SymIntArrayRef batch_shape() const { return points_.sym_sizes().slice(0, row_dim_); }
  c10::SymIntArrayRef rows_shape() const { return points_.sym_sizes().slice(0, row_dim_ + 1); }

  Sizes result_shape(bool keepdim) const {
    Sizes shape(batch_shape().begin(), batch_shape().end());
    if (keepdim) shape.emplace_back(1);
    if (points_.dim() > 1) shape.push_back(points_.sym_size(-1));
    return shape;
  }

  RowArray for_each_row(const Tensor& tensor) {
    return row_array(tensor.expand_symint(rows_shape()), row_dim_);
  }

 private:
  const Tensor& points_;
  int64_t row_dim_;
};

// Makes `precise` too, unless it is null.
Tensor find_mean(const Tensor& points, const OptionalTensor& lengths, const OptionalTensor& mask,
                 const OptionalTensor& weights, bool skip_nonfinite, bool keepdim,
                 const OptionalScalar& fill, OptionalType dtype, Tensor* precise) {
  const Checks checks("mean", "points", points);
  const ScalarType type = checks.result_type("mean", dtype);
  Clouds clouds(checks, points, lengths, mask, skip_nonfinite);
  if (is_given(weights)) {
    checks.floats("weights", *weights);
    checks.broadcasts("weights", *weights, clouds.rows_shape());
  }
  const uint64_t fill_bits = checks.fill_bits(fill, type);
  Tensor result = new_result(points, clouds.result_shape(keepdim), type);
  if (precise != nullptr) *precise = new_result(points, result.sym_sizes(), at::kDouble);
  if (points.is_meta()) return result;

  Outputs outputs = outputs_for("mean", result, fill_bits);
  if (precise != nullptr) outputs.precise_result = precise->mutable_data_ptr<double>();
  if (is_given(weights)) clouds.job.weights = {{clouds.for_each_row(*weights)}};
  if (clouds.job.weights) outputs.divide_by = DivideBy::kWeight;
  clouds.reduce(outputs);
  return result;
}

}  // namespace

Tensor mean(const Tensor& points, const OptionalTensor& lengths, const OptionalTensor& mask,
            const OptionalTensor& weights, bool skip_nonfinite, bool keepdim,
            const OptionalScalar& fill, OptionalType dtype, at::OptionalIntArrayRef dim) {
  if (!dim)
    return find_mean(points, lengths, mask, weights, skip_nonfinite, keepdim, fill, dtype, nullptr);
  const Checks checks("mean", "points", points);
  for (const auto& [name, is_used] : {std::pair{"lengths", is_given(lengths)},
                                      {"mask", is_given(mask)},
                                      {"weights", is_given(weights)},
                                      {"skip_nonfinite", skip_nonfinite}}) {
    checks.require(!is_used, "dim does not combine with ", name,
                   "; leave dim out, and move that dimension to the N of [..., N, C]");
  }
  const ScalarType type = checks.result_type("mean", dtype);
  return reduce_dims(checks, Dims(checks, dim), keepdim, "mean", type,
                     checks.fill_bits(fill, type));
}

TensorPair precise_mean(const Tensor& points, const OptionalTensor& lengths,
                        const OptionalTensor& mask, const Tensor& weights, bool skip_nonfinite,
                        bool keepdim, const OptionalScalar& fill, OptionalType dtype) {
  Tensor precise;
  Tensor result =
      find_mean(points, lengths, mask, weights, skip_nonfinite, keepdim, fill, dtype, &precise);
  return {result, precise};
}

Tensor kept(const Tensor& points, const OptionalTensor& lengths, const OptionalTensor& mask,
            bool skip_nonfinite) {
  const Checks checks("_kept", "points", points);
  checks.real("points", points);
  Clouds clouds(checks, points, lengths, mask, skip_nonfinite);
  Tensor result = new_result(points, clouds.rows_shape(), at::kBool);
  if (points.is_meta()) return result;

  const Job& job = clouds.job;
  clouds.map({job, {}, 1, 1}, MarkKept{{{job.values}},
                                       job.skip_nonfinite ? job.columns : 0,
                                       static_cast<uint8_t*>(result.mutable_data_ptr())});
  return result;
}

TensorPair bounds(const Tensor& points, const OptionalTensor& lengths, const OptionalTensor& mask,
                  bool skip_nonfinite, bool keepdim, const OptionalScalar& fill) {
  const Checks checks("bounds", "points", points);
  checks.floats("points", points);
  Clouds clouds(checks, points, lengths, mask, skip_nonfinite);
  const uint64_t fill_bits = checks.fill_bits(fill, points.scalar_type());
  const Sizes shape = clouds.result_shape(keepdim);
  Tensor minimum = new_result(points, shape, points.scalar_type());
  Tensor maximum = new_result(points, shape, points.scalar_type());
  if (points.is_meta()) return {minimum, maximum};

  Outputs outputs = outputs_for("min", minimum, fill_bits);
  outputs.maximum = maximum.mutable_data_ptr();
  clouds.reduce(outputs);
  return {minimum, maximum};
}

TensorPair covariance(const Tensor& points, const OptionalTensor& lengths,
                      const OptionalTensor& mask, bool skip_nonfinite, int64_t correction,
                      OptionalType dtype) {
  const Checks checks("covariance", "points", points);
  checks.floats("points", points);
  checks.input_rank(2, "[..., N, C]");
  const c10::SymInt columns = points.sym_size(-1);
  checks.require(holds(columns.sym_le(OuterTerm::kMaxColumns)), "points must have at most ",
                 OuterTerm::kMaxColumns, " columns, but has ", columns);
  checks.require(correction > -(int64_t{1} << 62), "correction must be above -2^62, but is ",
                 correction);
  const ScalarType type = checks.result_type("mean", dtype);
  Clouds clouds(checks, points, lengths, mask, skip_nonfinite);
  Sizes shape = clouds.result_shape(false);
  Tensor means = new_result(points, shape, type);
  shape.push_back(columns);
  Tensor matrices = new_result(points, shape, type);
  if (points.is_meta()) return {means, matrices};

  const Tensor centres = new_result(points, means.sym_sizes(), at::kDouble);
  Outputs outputs = outputs_for("mean", means, checks.fill_bits(std::nullopt, type));
  outputs.precise_result = centres.mutable_data_ptr<double>();
  clouds.reduce(outputs);

  clouds.job.term = TermKind::kOuter;
  clouds.job.centre = std::exchange(outputs.precise_result, nullptr);
  outputs.result = matrices.mutable_data_ptr();
  outputs.correction = correction;
  clouds.reduce(outputs);
  return {means, matrices};
}

Tensor partial(const Tensor& points, const OptionalTensor& lengths, const OptionalTensor& mask,
               bool skip_nonfinite) {
  const Checks checks("partial", "points", points);
  checks.floats("points", points);
  Clouds clouds(checks, points, lengths, mask, skip_nonfinite);
  Sizes shape = clouds.result_shape(false);
  shape.emplace_back(kStateWords);
  Tensor state = new_result(points, shape, at::kLong);
  if (!points.is_meta()) clouds.reduce(state_outputs(state));
  return state;
}

Tensor finish(const Tensor& state, std::string_view reduce, ScalarType dtype) {
  const Checks checks("finish", "state", state);
  checks.require(state.dtype() == at::kLong, "state must be int64, as partial gives it, but is ",
                 TypeName{state.scalar_type()});
  checks.require(state.dim() >= 1 && holds(state.sym_size(-1).sym_eq(kStateWords)),
                 "state must have shape [..., ", kStateWords, "], but has shape ",
                 state.sym_sizes());
  checks.require(reduce == "sum" || reduce == "mean", R"(reduce must be "sum" or "mean", but is ")",
                 reduce, "\"");
  checks.result_type("mean", dtype);
  Tensor result = new_result(state, state.sym_sizes().slice(0, state.dim() - 1), dtype);
  if (state.is_meta()) return result;

  const Tensor states = state.contiguous();
  const uint64_t fill = reduce == "sum" ? 0 : checks.fill_bits(std::nullopt, dtype);
  const Job job{{{.groups = 1}},
                {{{states.const_data_ptr(), Kind::kInt64}}, result.numel()},
                outputs_for(reduce, result, fill)};
  run_on(state.device(), [&](Backend& backend) { backend.finish(job); });
  return result;
}

}  // namespace reduce::ops
