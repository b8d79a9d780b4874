// The operators on [..., N, C] clouds: mean, bounds, partial and finish.
#include "ops/clouds.h"

#include "job/results.h"
#include "ops/dims.h"
#include "ops/library.h"
#include "ops/private_operators.h"
#include "ops/weights.h"

namespace reduce::ops {
namespace {

// Unless `precise` is null, it receives the same mean rounded to float64.
Tensor find_mean(const Tensor& points, const OptionalTensor& lengths, const OptionalTensor& mask,
                 const OptionalTensor& weights, bool skip_nonfinite, bool keepdim,
                 const OptionalScalar& fill, OptionalType dtype, Tensor* precise) {
  const Checks checks("mean", "points", points);
  const ScalarType type = checks.result_type("mean", dtype);
  Clouds clouds(checks, points, lengths, mask, skip_nonfinite, weights);
  const uint64_t fill_bits = checks.fill_bits(fill, type);
  Tensor result = new_result(points, clouds.result_shape(keepdim), type);
  if (precise != nullptr) *precise = new_result(points, result.sym_sizes(), at::kDouble);
  if (points.is_meta()) return result;

  Outputs outputs = outputs_for("mean", result, fill_bits);
  if (precise != nullptr) outputs.precise_result = precise->mutable_data_ptr<double>();
  divide_by_weights(clouds, outputs);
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
  if (!points.is_meta()) clouds.mark_kept_rows(static_cast<uint8_t*>(result.mutable_data_ptr()));
  return result;
}

TensorPair bounds(const Tensor& points, const OptionalTensor& lengths, const OptionalTensor& mask,
                  bool skip_nonfinite, bool keepdim, const OptionalScalar& fill) {
  const Checks checks("bounds", "points", points);
  checks.real("points", points);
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

Tensor partial(const Tensor& points, const OptionalTensor& lengths, const OptionalTensor& mask,
               bool skip_nonfinite) {
  const Checks checks("partial", "points", points);
  checks.real("points", points);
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
  reduce = canonical_name(reduce);
  checks.require(reduce == "sum" || reduce == "mean", R"(reduce must be "sum" or "mean", but is ")",
                 reduce, "\"");
  checks.result_type("mean", dtype);
  Tensor result = new_result(state, state.sym_sizes().slice(0, state.dim() - 1), dtype);
  if (state.is_meta()) return result;

  const Tensor states = state.contiguous();
  const uint64_t fill = reduce == "sum" ? 0 : checks.fill_bits(std::nullopt, dtype);
  const Job job{{{.groups = 1}},
                {{{states.const_data_ptr(), DType::kInt64}}, result.numel()},
                outputs_for(reduce, result, fill)};
  run_on(state.device(), [&](Backend& backend) { backend.finish(job); });
  return result;
}

TORCH_LIBRARY_FRAGMENT(reduce, library) {
  define<mean>(
      library,
      "mean(Tensor points, Tensor? lengths=None, Tensor? mask=None, Tensor? weights=None, *, "
      "bool skip_nonfinite=False, bool keepdim=False, Scalar? fill=None, "
      "ScalarType? dtype=None, int[1]? dim=None) -> Tensor",
      {.shims = {8, 9}});
  define<precise_mean>(
      library,
      "_precise_mean(Tensor points, Tensor? lengths, Tensor? mask, Tensor weights, "
      "bool skip_nonfinite, bool keepdim, Scalar? fill, ScalarType? dtype) "
      "-> (Tensor mean, Tensor precise)",
      {.shims = {8}});
  define<kept>(library,
               "_kept(Tensor points, Tensor? lengths, Tensor? mask, bool skip_nonfinite) -> Tensor",
               {.has_derivative = false});
  define<bounds>(library,
                 "bounds(Tensor points, Tensor? lengths=None, Tensor? mask=None, *, "
                 "bool skip_nonfinite=False, bool keepdim=False, Scalar? fill=None) "
                 "-> (Tensor min, Tensor max)",
                 {.shims = {6}});
  define<partial>(library,
                  "partial(Tensor points, Tensor? lengths=None, Tensor? mask=None, *, "
                  "bool skip_nonfinite=False) -> Tensor",
                  {.has_derivative = false});
  define<finish>(library, "finish(Tensor state, str reduce, ScalarType dtype) -> Tensor",
                 {.has_derivative = false, .shims = {3}});
}

}  // namespace reduce::ops
