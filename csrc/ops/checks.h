// Argument checks. They use symbolic sizes, so they also run on fake tensors and add no guards.
#pragma once

#include "job/job.h"
#include "ops/operators.h"

namespace reduce::ops {

inline bool holds(const c10::SymBool& condition) {
  return condition.expect_true(__FILE__, __LINE__);
}

// As Python spells it: torch.float32.
std::string name_of(ScalarType type);
// Empty for a type that no kernel reads.
std::optional<Kind> kind_of(ScalarType type);

// `list` is contiguous, and int32 or int64.
inline IndexArray index_array(const Tensor& list) {
  return {list.const_data_ptr(), list.scalar_type() == at::kLong};
}

// The checks of one call. Each names the operator and the argument.
class Checks {
 public:
  Checks(const char* op, const char* input_name, const Tensor& input)
      : op_(op), input_name_(input_name), input_(input) {}

  template <class... Parts>
  void require(bool condition, const Parts&... parts) const {
    TORCH_CHECK(condition, "reduce::", op_, ": ", parts...);
  }

  void input_rank(int64_t least, const char* shape) const;
  void same_device(const char* name, const Tensor& tensor) const;
  void floats(const char* name, const Tensor& tensor) const;
  void indices(const char* name, const Tensor& tensor) const;
  void index_list(const char* name, const Tensor& tensor) const;
  void one_for_each_row(const char* name, const Tensor& tensor) const;
  void shape(const char* name, const Tensor& tensor, c10::SymIntArrayRef expected) const;
  void broadcasts(const char* name, const Tensor& tensor, c10::SymIntArrayRef target) const;

  // Checks `reduce`, the input's type and `dtype`. `advice` ends the message for a bad `dtype`.
  ScalarType result_type(std::string_view reduce, OptionalType dtype,
                         const char* advice = "") const;
  // The bits of `fill` in the result type. It is NaN if there is none.
  uint64_t fill_bits(const OptionalScalar& fill, ScalarType type) const;

  // Each entry of a contiguous list lies in [least, most]. CUDA's kernels check their own lists.
  void entries(const char* name, const Tensor& tensor, int64_t least, int64_t most,
               const char* limit) const;

 private:
  const char* op_;
  const char* input_name_;
  const Tensor& input_;
};

}  // namespace reduce::ops
