#include "ops/checks.h"

#include <ATen/core/Formatting.h>

#include "cpu/float_mode.h"
#include "exact/rounding.h"

namespace reduce::ops {
namespace {

constexpr const char* kFloatTypes = "float16, bfloat16, float32 or float64";

bool is_float_type(ScalarType type) {
  const std::optional<Kind> kind = kind_of(type);
  return kind && is_float(*kind);
}

// Spelled out only if a check fails.
struct TypeName {
  ScalarType type;
};

std::ostream& operator<<(std::ostream& stream, TypeName name) {
  return stream << name_of(name.type);
}

}  // namespace

std::string name_of(ScalarType type) {
  // TorchScript passes any integer as a type.
  if (static_cast<int>(type) < 0 || type >= ScalarType::Undefined)
    return std::to_string(static_cast<int>(type));
  return "torch." + std::string(c10::getDtypeNames(type).first);
}

std::optional<Kind> kind_of(ScalarType type) {
  // In the order of Kind.
  constexpr std::array kTypes{at::kHalf, at::kBFloat16, at::kFloat,  at::kDouble, at::kBool,
                              at::kByte, at::kChar,     at::kUInt16, at::kShort,  at::kUInt32,
                              at::kInt,  at::kUInt64,   at::kLong};
  const size_t number = std::find(kTypes.begin(), kTypes.end(), type) - kTypes.begin();
  return number < kTypes.size() ? std::optional(static_cast<Kind>(number)) : std::nullopt;
}

void Checks::input_rank(int64_t least, const char* shape) const {
  require(input_.dim() >= least, input_name_, " must have shape ", shape, ", but has shape ",
          input_.sym_sizes());
}

void Checks::same_device(const char* name, const Tensor& tensor) const {
  require(tensor.device() == input_.device(), name, " must be on the device of ", input_name_, ", ",
          input_.device(), ", but is on ", tensor.device());
}

void Checks::floats(const char* name, const Tensor& tensor) const {
  require(is_float_type(tensor.scalar_type()), name, " must be ", kFloatTypes, ", but is ",
          TypeName{tensor.scalar_type()});
}

void Checks::indices(const char* name, const Tensor& tensor) const {
  require(tensor.scalar_type() == at::kInt || tensor.scalar_type() == at::kLong, name,
          " must be int32 or int64, but is ", TypeName{tensor.scalar_type()});
  same_device(name, tensor);
}

void Checks::index_list(const char* name, const Tensor& tensor) const {
  indices(name, tensor);
  require(tensor.dim() == 1, name, " must be 1-D, but has shape ", tensor.sym_sizes());
}

void Checks::one_for_each_row(const char* name, const Tensor& tensor) const {
  indices(name, tensor);
  shape(name, tensor, input_.sym_sizes().slice(0, 1));
}

void Checks::shape(const char* name, const Tensor& tensor, c10::SymIntArrayRef expected) const {
  const c10::SymIntArrayRef sizes = tensor.sym_sizes();
  bool equal = sizes.size() == expected.size();
  for (size_t d = 0; equal && d < sizes.size(); ++d) equal = holds(sizes[d].sym_eq(expected[d]));
  require(equal, name, " must have shape ", expected, " to match ", input_name_, ", but has shape ",
          sizes);
}

void Checks::broadcasts(const char* name, const Tensor& tensor, c10::SymIntArrayRef target) const {
  same_device(name, tensor);
  const c10::SymIntArrayRef sizes = tensor.sym_sizes();
  bool fits = sizes.size() <= target.size();
  for (size_t d = 0; fits && d < sizes.size(); ++d) {
    fits = TORCH_GUARD_OR_FALSE(sizes[d].sym_eq(1)) ||
           holds(sizes[d].sym_eq(target[target.size() - sizes.size() + d]));
  }
  require(fits, name, " must broadcast to ", target, ", one entry for each point, but has shape ",
          sizes);
}

ScalarType Checks::result_type(std::string_view reduce, OptionalType dtype,
                               const char* advice) const {
  require(reduce == "sum" || reduce == "mean" || reduce == "min" || reduce == "max",
          R"(reduce must be "sum", "mean", "min" or "max", but is ")", reduce, "\"");
  const ScalarType input = input_.scalar_type();
  require(kind_of(input).has_value(), input_name_, " must be ", kFloatTypes,
          ", an integer type or bool, but is ", TypeName{input});
  const bool integer_sum = !is_float_type(input) && reduce == "sum";
  if (dtype) {
    require(is_float_type(*dtype) || (integer_sum && *dtype == at::kLong), "dtype must be ",
            integer_sum ? "int64, " : "", kFloatTypes, ", but is ", TypeName{*dtype}, advice);
    return *dtype;
  }
  require(is_float_type(input) || reduce != "mean", input_name_, " is ", TypeName{input},
          "; for its mean, pass dtype as ", kFloatTypes);
  return integer_sum ? at::kLong : input;
}

uint64_t Checks::fill_bits(const OptionalScalar& fill, ScalarType type) const {
  const Kind kind = *kind_of(type);
  if (!fill) return format_of(kind).nan();
  require(!fill->isComplex(), "fill must be a real number, but is ", *fill);
  if (fill->isSymbolic()) return 0;  // Only tracing passes one, and it runs no kernel.
  const cpu::DefaultFloatMode mode;
  const bool is_whole = !fill->isFloatingPoint();
  bool negative = fill->toDouble() < 0;
  uint64_t magnitude = 0;
  if (is_whole) magnitude = negative ? magnitude_of(fill->toLong()) : fill->toUInt64();
  if (is_float(kind)) {
    const Format format = format_of(kind);
    if (!is_whole) return round_to(fill->toDouble(), kind);
    return format.sign(negative) | round_magnitude(magnitude, 0, false, format);
  }
  bool fits = true;
  if (!is_whole) {
    const double size = std::fabs(std::nearbyint(fill->toDouble()));
    fits = size < 0x1p64;
    magnitude = fits ? static_cast<uint64_t>(size) : 0;
    negative = negative && magnitude != 0;
  }
  const bool is_signed = type != at::kBool && c10::isSignedType(type);
  const uint64_t most =
      type == at::kBool ? 1 : UINT64_MAX >> (64 - 8 * size_of(kind) + (is_signed ? 1 : 0));
  fits = fits && (negative ? is_signed && magnitude <= most + 1 : magnitude <= most);
  require(fits, "fill must fit the result type, ", TypeName{type}, ", but is ", *fill);
  return negative ? 0 - magnitude : magnitude;
}

void Checks::entries(const char* name, const Tensor& tensor, int64_t least, int64_t most,
                     const char* limit) const {
  if (!tensor.is_cpu()) return;
  const IndexArray list = index_array(tensor);
  const int64_t count = tensor.numel();
  const int64_t i = list.visit([&](const auto* entry) {
    const auto is_outside = [=](int64_t value) { return value < least || value > most; };
    return std::find_if(entry, entry + count, is_outside) - entry;
  });
  if (i == count) return;
  require(false, name, "[", i, "] is ", list[i], ", but must ",
          least == INT64_MIN ? "be at most " : "lie in 0..", most, " (", limit, ")");
}

}  // namespace reduce::ops
