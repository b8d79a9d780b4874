// The operators center and normalize, and the elementwise operation that the derivatives of
// normalize use.
#include "ops/clouds.h"
#include "ops/grouped.h"
#include "ops/library.h"

namespace reduce::ops {
namespace {

struct Centered {
  Tensor points;
  Tensor centroid;
  Tensor radius;
  Tensor farthest;

  FourTensors all() const { return {points, centroid, radius, farthest}; }
};

// How much to do after centering. To scale is to divide by the cloud's radius, to mark is to flag
// the points that lie at the radius, and to widen is to scale but return the radius as float32.
enum class Steps : uint8_t { kCenter, kScale, kScaleAndMark, kWidenAndMark };

Centered center_clouds(Steps steps, const Tensor& points, const OptionalTensor& lengths,
                       const OptionalTensor& mask, bool skip_nonfinite) {
  const Checks checks(steps == Steps::kCenter ? "center" : "normalize", "points", points);
  checks.floats("points", points,
                at::isIntegralType(points.scalar_type(), /*includeBool=*/true)
                    ? "; convert integers with points.double()"
                    : "");
  Clouds clouds(checks, points, lengths, mask, skip_nonfinite);
  const ScalarType type = points.scalar_type();
  Centered results{new_result(points, points.sym_sizes(), type),
                   new_result(points, clouds.result_shape(false), type)};
  const bool widens = steps == Steps::kWidenAndMark;
  checks.require(!widens || type == at::kHalf, "points must be float16 for a wide radius");
  if (steps != Steps::kCenter)
    results.radius = new_result(points, clouds.batch_shape(), widens ? at::kFloat : type);
  if (steps >= Steps::kScaleAndMark)
    results.farthest = new_result(points, clouds.rows_shape(), at::kBool);
  if (points.is_meta()) return results;

  const Outputs outputs = outputs_for("mean", results.centroid, checks.fill_bits({}, type));
  Job& job = clouds.job;
  if (!job.has_results()) {
    clouds.reduce(outputs);  // There is nothing to compute, but the job checks the lengths.
    if (results.radius.defined()) results.radius.zero_();
    if (results.farthest.defined()) results.farthest.zero_();
    return results;
  }
  clouds.mark_nonfinite_rows();
  job.set_outputs(outputs);
  const auto data = [](const Tensor& result) {
    return result.defined() ? result.mutable_data_ptr() : nullptr;
  };
  const Centering centering{data(results.points), data(results.radius),
                            static_cast<uint8_t*>(data(results.farthest)), widens};
  run_on(points.device(), [&](Backend& backend) { backend.center(job, centering); });
  return results;
}

}  // namespace

Tensor center(const Tensor& points, const OptionalTensor& lengths, const OptionalTensor& mask,
              bool skip_nonfinite) {
  return center_clouds(Steps::kCenter, points, lengths, mask, skip_nonfinite).points;
}

TensorTriple normalize(const Tensor& points, const OptionalTensor& lengths,
                       const OptionalTensor& mask, bool skip_nonfinite) {
  const Centered results = center_clouds(Steps::kScale, points, lengths, mask, skip_nonfinite);
  return {results.points, results.centroid, results.radius};
}

FourTensors marked_normalize(const Tensor& points, const OptionalTensor& lengths,
                             const OptionalTensor& mask, bool skip_nonfinite) {
  return center_clouds(Steps::kScaleAndMark, points, lengths, mask, skip_nonfinite).all();
}

FourTensors wide_normalize(const Tensor& points, const OptionalTensor& lengths,
                           const OptionalTensor& mask, bool skip_nonfinite) {
  return center_clouds(Steps::kWidenAndMark, points, lengths, mask, skip_nonfinite).all();
}

Tensor rescale(const Tensor& points, const OptionalTensor& mask, const Tensor& center,
               const Tensor& radius, const Tensor& pulls, const Tensor& scaled,
               const OptionalTensor& shift) {
  const Checks checks("_rescale", "points", points);
  checks.floats("points", points);
  checks.floats("centre", center);
  Grouped grouped(checks, by_mask(mask), points.sym_sizes());
  const ScalarType type = points.scalar_type();
  const ScalarType work = working_type(type, center.scalar_type());
  const c10::SymIntArrayRef shape = points.sym_sizes();
  checks.typed("centre", center, work, grouped.groups_shape());
  if (is_given(shift)) checks.typed("shift", *shift, work, grouped.groups_shape());
  const ScalarType radius_type = radius.scalar_type() == at::kFloat ? at::kFloat : type;
  checks.typed("radius", radius, radius_type, shape.slice(0, shape.size() - 2));
  checks.typed("pulls", pulls, work, shape.slice(0, shape.size() - 1));
  checks.typed("scaled", scaled, type, shape);
  Tensor result = new_result(points, shape, type);
  if (points.is_meta()) return result;

  const Heads heads = grouped.heads();
  Rescale formula{grouped.of_rows(heads, points), grouped.of_groups(heads, center),
                  grouped.of_groups(heads, radius.unsqueeze(-1).expand_as(center)),
                  grouped.of_rows(heads, pulls), grouped.of_rows(heads, scaled)};
  if (is_given(shift)) formula.shifts = grouped.of_groups(heads, *shift);
  grouped.elementwise(grouped.members(heads),
                      storing(formula, work, destination(result, heads.columns())));
  return result;
}

TORCH_LIBRARY_FRAGMENT(reduce, library) {
  define<center>(library,
                 "center(Tensor points, Tensor? lengths=None, Tensor? mask=None, "
                 "bool skip_nonfinite=False) -> Tensor");
  define<normalize>(
      library,
      "normalize(Tensor points, Tensor? lengths=None, Tensor? mask=None, "
      "bool skip_nonfinite=False) -> (Tensor points, Tensor centroid, Tensor radius)");
  define<marked_normalize>(
      library,
      "_marked_normalize(Tensor points, Tensor? lengths, Tensor? mask, bool skip_nonfinite) "
      "-> (Tensor points, Tensor centroid, Tensor radius, Tensor farthest)");
  define<wide_normalize>(
      library,
      "_wide_normalize(Tensor points, Tensor? lengths, Tensor? mask, bool skip_nonfinite) "
      "-> (Tensor points, Tensor centroid, Tensor radius, Tensor farthest)");
  define<rescale>(
      library,
      "_rescale(Tensor points, Tensor? mask, Tensor centre, Tensor radius, Tensor pulls, "
      "Tensor scaled, Tensor? shift) -> Tensor");
}

}  // namespace reduce::ops
