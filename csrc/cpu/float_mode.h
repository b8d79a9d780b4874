// The thread's floating-point environment: the modes that exactness needs, and the flag that
// proves it.
#pragma once

#include <cfenv>
#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace reduce::cpu {

// While it lives, this thread rounds to nearest and keeps subnormals, whatever mode it was left in.
// The caller gets its modes and its flags back.
class DefaultFloatMode {
 public:
#ifdef __x86_64__
  DefaultFloatMode() : saved_(_mm_getcsr()) {
    if ((saved_ & ~_MM_EXCEPT_MASK) != kDefault) _mm_setcsr(kDefault);
  }
  ~DefaultFloatMode() {
    if (_mm_getcsr() != saved_) _mm_setcsr(saved_);
  }
#else
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }
#endif
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
#ifdef __x86_64__
  static constexpr uint32_t kDefault = 0x1f80;
  uint32_t saved_;
#else
  std::fenv_t saved_{};
#endif
};

// Runs `work`, and says whether IEEE 754's inexact flag stayed clear. Compilers do not order
// arithmetic against that flag, so `work` must read its terms from memory and write to `output`.
template <class Work>
bool leaves_flag_clear(const void* output, const Work& work) {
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

// Some emulators never raise it, Valgrind among them.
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
bool is_exact(const void* output, const Work& work) {
  return leaves_flag_clear(output, work) && has_inexact_flag();
}

}  // namespace reduce::cpu
