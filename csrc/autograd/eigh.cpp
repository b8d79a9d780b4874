// The derivatives of eigh, which are those of torch.linalg.eigh. For A = V diag(λ) Vᵀ, a symmetric
// change dA gives P = Vᵀ dA V, and then
//
//   dλ = the diagonal of P        dV = V (P / E), where E[i, j] = λ[j] - λ[i]
//
// The division is entry by entry, and gives 0 where E is 0. Two equal eigenvalues leave their
// vectors free to turn in their plane, and that turn thus counts as none. So the first derivatives
// of everything else, such as the normal of a square patch, are finite and right. A second
// derivative there would need the limit of that 0 / 0, so it is NaN, as in torch.
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include "autograd/neighbors.h"

namespace reduce::autograd {
namespace {

// a @ b in float64. Unlike torch's matmul, it adds in the same order on every device.
Tensor matrix_product(const Tensor& a, const Tensor& b) {
  Shape shape = a.sym_sizes().vec();
  shape.push_back(a.sym_size(-1));
  return summed_products(a.unsqueeze(-2).expand_symint(shape),
                         b.mT().unsqueeze(-3).expand_symint(shape), a.sym_sizes().vec(),
                         at::kDouble);
}

struct EighRule {
  static constexpr const char* kName = "ReduceEighBackward";
  Input matrices;
  Tensor values;
  Tensor vectors;

  auto fields() { return std::tie(matrices, values, vectors); }

  Tensor over_gaps(const Tensor& x) const {
    const Tensor wide = values.to(at::kDouble);
    return divided(x, wide.unsqueeze(-2).sub(wide.unsqueeze(-1)), at::kDouble);
  }

  // For each matrix, a zero whose derivative is NaN if two eigenvalues are equal, and else zero.
  // The NaN factor stays in the derivative, although nan_to_num() takes it out of the value.
  // Subtracting this zero changes no bit of a first derivative.
  Tensor guard_against_ties() const {
    const Tensor wide = values.to(at::kDouble);
    const Tensor gaps = wide.slice(-1, 1).sub(wide.slice(-1, 0, -1));
    const Tensor factors = at::zeros_like(gaps).masked_fill(gaps.eq(0), NAN);
    return gaps.mul(factors).nan_to_num(0).sum(-1, /*keepdim=*/true).unsqueeze(-1);
  }

  Tensors backward(const Tensors& gradients) const {
    const Tensor basis = vectors.to(at::kDouble);
    Tensor inner = gradients[0].defined() ? gradients[0].to(at::kDouble).diag_embed() : Tensor();
    if (gradients[1].defined()) {
      const Tensor turns = matrix_product(basis.mT(), gradients[1].to(at::kDouble));
      inner = plus(inner, over_gaps(turns.sub(turns.mT()).div(2)));
    }
    const Tensor gradient = matrix_product(matrix_product(basis, inner), basis.mT());
    return {rounded(gradient.sub(guard_against_ties()), matrices.type)};
  }

  Tensors jvp(const Tensors& /*outputs*/) const {
    const Tensor basis = vectors.to(at::kDouble);
    const Tensor change =
        matrix_product(matrix_product(basis.mT(), matrices.tangent.to(at::kDouble)), basis)
            .sub(guard_against_ties());
    return {rounded(change.diagonal(0, -2, -1), matrices.type),
            rounded(matrix_product(basis, over_gaps(change)), matrices.type)};
  }
};

TensorPair eigh(c10::DispatchKeySet keys, const Tensor& matrices) {
  TensorPair results = kEigh.below_autograd(keys, matrices);
  const auto& [values, vectors] = results;
  attach(EighRule{matrices, values, vectors}, {values, vectors});
  return results;
}

}  // namespace

TORCH_LIBRARY_IMPL(reduce, Autograd, library) { library.impl("eigh", &eigh); }

}  // namespace reduce::autograd
