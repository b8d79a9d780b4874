// Exactness needs IEEE defaults, whatever mode the calling thread was left in.
#pragma once

#include <cfenv>
#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace reduce::cpu {

// While it lives, this thread rounds to nearest and keeps subnormals.
class DefaultFloatMode {
 public:
#ifdef __x86_64__
  DefaultFloatMode() : saved_(_mm_getcsr()) {
    if (differs()) _mm_setcsr(kDefault);
  }
  ~DefaultFloatMode() {
    if (differs()) _mm_setcsr(saved_);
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
  static constexpr uint32_t kStatusFlags = 0x3f;
  bool differs() const { return (saved_ & ~kStatusFlags) != kDefault; }
  uint32_t saved_;
#else
  std::fenv_t saved_{};
#endif
};

}  // namespace reduce::cpu
