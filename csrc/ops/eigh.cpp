// The eigh operator.
#include "ops/call.h"
#include "ops/library.h"

namespace reduce::ops {

TensorPair eigh(const Tensor& matrices) {
  const Checks checks("eigh", "matrices", matrices);
  checks.floats("matrices", matrices);
  checks.require(
      matrices.dim() >= 2 && holds(matrices.sym_size(-1).sym_eq(matrices.sym_size(-2))) &&
          holds(matrices.sym_size(-1).sym_le(kMaxEighColumns)),
      "matrices must have shape [..., C, C] with C up to ", kMaxEighColumns, ", but has shape ",
      matrices.sym_sizes(), "; for larger matrices, use torch.linalg.eigh");
  const c10::SymIntArrayRef shape = matrices.sym_sizes();
  Tensor values = new_result(matrices, shape.slice(0, shape.size() - 1), matrices.scalar_type());
  Tensor vectors = new_result(matrices, shape, matrices.scalar_type());
  if (matrices.is_meta() || matrices.numel() == 0) return {values, vectors};

  Call call(matrices.device());
  call.read_values(matrices);
  const Eigh work{call.job.values, call.job.groups, static_cast<int>(call.job.columns),
                  values.mutable_data_ptr(), vectors.mutable_data_ptr()};
  run_on(matrices.device(), [&](Backend& backend) { backend.eigh(work); });
  return {values, vectors};
}

TORCH_LIBRARY_FRAGMENT(reduce, library) {
  define<eigh>(library, "eigh(Tensor matrices) -> (Tensor eigenvalues, Tensor eigenvectors)");
}

}  // namespace reduce::ops
