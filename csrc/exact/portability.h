// The macros and small functions that let one header compile for both the host and the device, and
// the checks that the compiler keeps to IEEE 754 arithmetic.
#pragma once

#include <bit>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>

// GCC clears __GCC_IEC_559 for each flag that relaxes arithmetic.
#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || (defined(__GCC_IEC_559) && __GCC_IEC_559 == 0)
#error "torch_reduce relies on IEEE 754 arithmetic; build it without -ffast-math or any part of it"
#endif
#if defined(__clang__) && defined(__x86_64__)
// Clang has no macro for the other parts of -ffast-math, but refuses this pragma under them.
#pragma float_control(except, on, push)  // torch_reduce relies on IEEE 754 arithmetic
#pragma float_control(pop)
#endif
static_assert(FLT_EVAL_METHOD == 0, "each operation must round to its own type");

#ifdef __CUDACC__
#define REDUCE_INLINE __host__ __device__ __forceinline__
#define REDUCE_DEVICE __device__ __forceinline__
#define REDUCE_FLATTEN REDUCE_INLINE
// Large functions are not inlined, so that the code around them keeps its registers. But in code
// for the device linker each call saves its registers to memory, which costs a short kernel more.
#ifdef __CUDACC_RDC__
#define REDUCE_LARGE __forceinline__
#else
#define REDUCE_LARGE inline __noinline__
#endif
#define REDUCE_OUTLINE __host__ __device__ REDUCE_LARGE
// Marks a template that is given host functions on the host, and device functions on the device.
#define REDUCE_CALLS_EITHER_SIDE _Pragma("nv_exec_check_disable")
#else
#define REDUCE_INLINE inline __attribute__((always_inline))
#define REDUCE_FLATTEN __attribute__((flatten))
#define REDUCE_OUTLINE inline
#define REDUCE_CALLS_EITHER_SIDE
#endif
#define REDUCE_INLINE_LAMBDA __attribute__((always_inline))
// Marks what the binding may use of the core. See core.h.
#define REDUCE_EXPORT __attribute__((visibility("default")))

namespace reduce {

// The number of bits up to and including the highest set bit. `value` must not be zero.
REDUCE_INLINE int bit_width(uint64_t value) {
#ifdef __CUDA_ARCH__
  return 64 - __clzll(static_cast<long long>(value));
#else
  return 64 - __builtin_clzll(value);
#endif
}

template <class T>
REDUCE_INLINE constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
REDUCE_INLINE constexpr T max(T a, T b) {
  return a < b ? b : a;
}

// a / b rounded up, for a >= 0 and b > 0. No step can overflow, however large they are.
REDUCE_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) {
  return a == 0 ? 0 : (a - 1) / b + 1;
}

REDUCE_INLINE constexpr int64_t wrapping_add(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
}

}  // namespace reduce
