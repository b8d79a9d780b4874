// Controls the thread's floating-point environment: the modes that exact arithmetic needs, and the
// inexact flag, which proves that a computation did not round.
#pragma once

#include <cfenv>
#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace reduce::cpu {

// A thread's rounding direction, its treatment of subnormals, and its exception masks and flags.
// The default mode rounds to nearest and keeps subnormals.
#ifdef __x86_64__
struct FloatMode {
  static constexpr uint32_t kDefault = 0x1f80;
  uint32_t control = kDefault;

  static FloatMode current() { return {_mm_getcsr()}; }

  // Writing the control register is slow, so these two functions skip a write that is not needed.
  void restore() const {
    if (_mm_getcsr() != control) _mm_setcsr(control);
  }
  void leave_for_default() const {
    if ((control & ~_MM_EXCEPT_MASK) != kDefault) _mm_setcsr(kDefault);
  }
};
#else
struct FloatMode {
  std::fenv_t environment{};

  static FloatMode current() {
    FloatMode mode;
    std::fegetenv(&mode.environment);
    return mode;
  }

  void restore() const { std::fesetenv(&environment); }
  void leave_for_default() const { std::fesetenv(FE_DFL_ENV); }
};
#endif

// Sets this thread's mode for the lifetime of the object, then restores the earlier mode and flags.
class ScopedFloatMode {
 public:
  explicit ScopedFloatMode(const FloatMode& mode) { mode.restore(); }
  ScopedFloatMode(const ScopedFloatMode&) = delete;
  ScopedFloatMode& operator=(const ScopedFloatMode&) = delete;
  ~ScopedFloatMode() { earlier_.restore(); }

 protected:
  ScopedFloatMode() { earlier_.leave_for_default(); }

 private:
  FloatMode earlier_ = FloatMode::current();
};

// All floating-point arithmetic on the host must run within the scope of a DefaultFloatMode, even
// for a CUDA call. Code that may start a thread, which includes any torch operator, must stay
// outside that scope: a new thread inherits its parent's mode and keeps it for life.
class DefaultFloatMode : ScopedFloatMode {};

// Runs `work`, and says whether IEEE 754's inexact flag stayed clear. Compilers may move arithmetic
// across an access to that flag, and the fences hold only memory accesses in place. So `work` must
// read its terms from memory and write its results to `output`.
template <class Work>
bool leaves_flag_clear(void* output, const Work& work) {
  const auto fence = [&] { asm volatile("" : : "r"(output) : "memory"); };
#ifdef __x86_64__
  const auto is_raised = [] { return (_mm_getcsr() & _MM_EXCEPT_INEXACT) != 0; };
  if (is_raised()) _mm_setcsr(_mm_getcsr() & ~_MM_EXCEPT_INEXACT);
#else
  const auto is_raised = [] { return std::fetestexcept(FE_INEXACT) != 0; };
  if (is_raised()) std::feclearexcept(FE_INEXACT);
#endif
  fence();
  work();
  fence();
  return !is_raised();
}

// Whether the inexact flag works. Some emulators, Valgrind among them, never raise the flag.
inline bool has_inexact_flag() {
  static const bool raised = [] {
    volatile double tiny = 0x1p-60;
    double sum = 0;
    return !leaves_flag_clear(&sum, [&] { sum = 1 + tiny; });
  }();
  return raised;
}

// True only if no operation of `work` rounded or overflowed.
template <class Work>
bool is_exact(void* output, const Work& work) {
  return leaves_flag_clear(output, work) && has_inexact_flag();
}

enum class Direction : uint8_t { kDown, kUp };

// Like is_exact() above, but each operation of `work` rounds in the given direction. The thread
// must be in the default mode before the call, and is in the default mode after it.
template <class Work>
bool is_exact(Direction direction, void* output, const Work& work) {
  const bool up = direction == Direction::kUp;
#ifdef __x86_64__
  _mm_setcsr(FloatMode::kDefault | (up ? _MM_ROUND_UP : _MM_ROUND_DOWN));
  const bool is_clear = leaves_flag_clear(output, work);
  _mm_setcsr(FloatMode::kDefault);
#else
  std::fesetround(up ? FE_UPWARD : FE_DOWNWARD);
  const bool is_clear = leaves_flag_clear(output, work);
  std::fesetround(FE_TONEAREST);
#endif
  return is_clear && has_inexact_flag();
}

// Whether arithmetic obeys the rounding direction. Under Valgrind it does not.
inline bool has_directed_rounding() {
  static const bool obeyed = [] {
    const DefaultFloatMode mode;
    volatile double tiny = 0x1p-60;
    double sum = 0;
    is_exact(Direction::kUp, &sum, [&] { sum = 1 + tiny; });
    return sum > 1;
  }();
  return obeyed;
}

}  // namespace reduce::cpu
