// The element types and their binary formats, and how to read a float as an exact scaled integer.
#pragma once

#include <type_traits>

#include "exact/portability.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace reduce {

// Code compares these, so the order matters: the narrow floats, then float64, then bool and the
// integers by rising size.
enum class DType : uint8_t {
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kBool,
  kUInt8,
  kInt8,
  kUInt16,
  kInt16,
  kUInt32,
  kInt32,
  kUInt64,
  kInt64,
};

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// A torch bool, for which any byte but 0 is true. Reading a byte above 1 as a C++ bool would be
// undefined behaviour.
struct Bool {
  uint8_t byte;

  REDUCE_INLINE operator uint8_t() const { return byte != 0 ? 1 : 0; }
};

template <class T>
inline constexpr bool kIsInteger = std::is_integral_v<T> || std::is_same_v<T, Bool>;

REDUCE_INLINE constexpr bool is_float(DType dtype) { return dtype <= DType::kFloat64; }

REDUCE_INLINE constexpr int size_of(DType dtype) {
  if (dtype == DType::kFloat32) return 4;
  if (dtype == DType::kFloat64) return 8;
  if (is_float(dtype)) return 2;
  if (dtype == DType::kBool) return 1;
  return 1 << ((static_cast<int>(dtype) - static_cast<int>(DType::kUInt8)) / 2);
}

// An IEEE 754 binary format.
struct Format {
  int fraction_bits;
  int exponent_bits;

  REDUCE_INLINE constexpr int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  // The exponent field of infinities and NaNs.
  REDUCE_INLINE constexpr int special_exponent() const { return (1 << exponent_bits) - 1; }
  // The smallest subnormal is 2^lowest_bit().
  REDUCE_INLINE constexpr int lowest_bit() const { return 1 - bias() - fraction_bits; }
  REDUCE_INLINE constexpr uint64_t sign(bool negative) const {
    return static_cast<uint64_t>(negative) << (fraction_bits + exponent_bits);
  }
  REDUCE_INLINE constexpr uint64_t infinity() const {
    return static_cast<uint64_t>(special_exponent()) << fraction_bits;
  }
  REDUCE_INLINE constexpr uint64_t nan() const {
    return infinity() | uint64_t{1} << (fraction_bits - 1);
  }
};

REDUCE_INLINE constexpr Format format_of(DType dtype) {
  const int exponent_bits = dtype == DType::kFloat16 ? 5 : dtype >= DType::kFloat64 ? 11 : 8;
  const int bits = dtype == DType::kFloat32 ? 32 : dtype >= DType::kFloat64 ? 64 : 16;
  return {bits - 1 - exponent_bits, exponent_bits};
}

template <class T>
inline constexpr DType kDTypeOf = std::is_same_v<T, Float16>    ? DType::kFloat16
                                  : std::is_same_v<T, BFloat16> ? DType::kBFloat16
                                  : std::is_same_v<T, float>    ? DType::kFloat32
                                                                : DType::kFloat64;

// The unsigned integer with the size of a 4- or 8-byte type.
template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

// The unsigned integer with the size of any float type. Results are stored through this type.
template <class T>
using StoredBitsOf = std::conditional_t<sizeof(T) == 2, uint16_t, BitsOf<T>>;

// as_real() converts exactly to a type that has arithmetic: float for the narrow types, and double
// for float64.
REDUCE_INLINE float as_real(float value) { return value; }
REDUCE_INLINE double as_real(double value) { return value; }
REDUCE_INLINE float as_real(BFloat16 value) {
  return std::bit_cast<float>(uint32_t{value.bits} << 16);
}

REDUCE_INLINE float as_real(Float16 value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  // This uses masks in place of branches, so that loops which call it vectorise.
  const int32_t magnitude = value.bits & 0x7fff;
  const int32_t is_subnormal = -static_cast<int32_t>(magnitude < 0x0400);
  const int32_t is_special = -static_cast<int32_t>(magnitude >= 0x7c00);
  const int32_t normal = ((magnitude << 13) + ((127 - 15) << 23)) | (is_special & 0x7f800000);
  const auto subnormal = std::bit_cast<int32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  const int32_t bits = (subnormal & is_subnormal) | (normal & ~is_subnormal);
  return std::bit_cast<float>(static_cast<uint32_t>(bits) | (value.bits & 0x8000U) << 16);
#endif
}

template <class T>
using RealOf = decltype(as_real(T{}));

template <class T>
REDUCE_INLINE double as_double(T value) {
  if constexpr (kIsInteger<T>) {
    return static_cast<double>(value);
  } else {
    return as_real(value);
  }
}

REDUCE_INLINE bool is_finite(float value) { return fabsf(value) <= FLT_MAX; }
REDUCE_INLINE bool is_finite(double value) { return fabs(value) <= DBL_MAX; }
REDUCE_INLINE bool is_nan(double value) { return value != value; }

// `exponent` must lie in float64's normal range.
REDUCE_INLINE double power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

// The number integer * 2^exponent.
template <class Integer>
struct Scaled {
  Integer integer;
  int exponent;
};

// Writes a finite float or double exactly as integer * 2^exponent.
template <class Real>
REDUCE_INLINE auto decompose(Real value) {
  using Integer = std::make_signed_t<BitsOf<Real>>;
  constexpr Format kFormat = format_of(kDTypeOf<Real>);
  constexpr Integer kLeadingOne = Integer{1} << kFormat.fraction_bits;
  const auto bits = std::bit_cast<Integer>(value);
  const int field = static_cast<int>(bits >> kFormat.fraction_bits) & kFormat.special_exponent();
  const Integer magnitude = (bits & (kLeadingOne - 1)) | (field == 0 ? 0 : kLeadingOne);
  return Scaled<Integer>{bits < 0 ? -magnitude : magnitude,
                         max(field, 1) - 1 + kFormat.lowest_bit()};
}

// Calls `function` with a zero of the float type that `dtype` names.
REDUCE_CALLS_EITHER_SIDE
template <class Function>
REDUCE_INLINE auto with_float_type(DType dtype, Function&& function) {
  if (dtype == DType::kFloat32) return function(float{});
  if (dtype == DType::kFloat64) return function(double{});
  if (dtype == DType::kFloat16) return function(Float16{});
  return function(BFloat16{});
}

// Calls `function` with a zero of the narrow type that `dtype` names.
REDUCE_CALLS_EITHER_SIDE
template <class Function>
REDUCE_INLINE auto with_narrow_type(DType dtype, Function&& function) {
  if (dtype == DType::kFloat32) return function(float{});
  if (dtype == DType::kFloat16) return function(Float16{});
  return function(BFloat16{});
}

// Calls `function` with a zero of the integer or bool type that `dtype` names.
REDUCE_CALLS_EITHER_SIDE
template <class Function>
REDUCE_INLINE auto with_integer_type(DType dtype, Function&& function) {
  if (dtype == DType::kBool) return function(Bool{});
  if (dtype == DType::kUInt8) return function(uint8_t{});
  if (dtype == DType::kInt8) return function(int8_t{});
  if (dtype == DType::kUInt16) return function(uint16_t{});
  if (dtype == DType::kInt16) return function(int16_t{});
  if (dtype == DType::kUInt32) return function(uint32_t{});
  if (dtype == DType::kInt32) return function(int32_t{});
  if (dtype == DType::kUInt64) return function(uint64_t{});
  return function(int64_t{});
}

// Calls `function` with a zero of the unsigned integer type that has the size of `dtype`.
REDUCE_CALLS_EITHER_SIDE
template <class Function>
REDUCE_INLINE auto with_word_type(DType dtype, Function&& function) {
  const int size = size_of(dtype);
  if (size == 4) return function(uint32_t{});
  if (size == 8) return function(uint64_t{});
  if (size == 2) return function(uint16_t{});
  return function(uint8_t{});
}

template <class Function>
auto with_element_type(DType dtype, Function&& function) {
  return is_float(dtype) ? with_float_type(dtype, function) : with_integer_type(dtype, function);
}

}  // namespace reduce
