"""A call of an operator as a value, which can be moved, run and differentiated."""

from collections.abc import Callable
from dataclasses import dataclass

import hostile
import torch
from torch.autograd import forward_ad


def float_arguments(arguments):
    """The names of the differentiable arguments. A viewpoint only chooses signs."""
    floats = [k for k, v in arguments.items() if torch.is_tensor(v) and v.is_floating_point()]
    return [name for name in floats if name != "viewpoint"]


def parts(results):
    return [results] if torch.is_tensor(results) else list(results)


def placed(tensor, device, layout="contiguous"):
    """A copy of `tensor` on `device` and in `layout`. An expanded tensor stays expanded."""
    if tensor.dim() == 0:
        return tensor.to(device)
    unexpanded = tensor[tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())]
    return hostile.laid_out(unexpanded.to(device), layout).expand(tensor.shape)


@dataclass
class Call:
    function: Callable
    arguments: dict

    def __call__(self, **changed):
        return self.function(**(self.arguments | changed))

    def to(self, device, layouts=None):
        moved = {
            k: placed(v, device, layouts[k] if layouts else "contiguous")
            for k, v in self.arguments.items()
            if torch.is_tensor(v)
        }
        return Call(self.function, self.arguments | moved)

    def leaves(self, names=None):
        names = names or float_arguments(self.arguments)
        return {k: self.arguments[k].detach().requires_grad_() for k in names}

    def gradients(self, incoming, names=None, layout="contiguous"):
        """The gradients by argument name. `incoming` has a gradient, or None, for each result."""
        leaves = self.leaves(names)
        pairs = [
            (result, placed(gradient, result.device, layout))
            for result, gradient in zip(parts(self(**leaves)), parts(incoming), strict=True)
            if gradient is not None
        ]
        results, given = zip(*pairs, strict=True)
        found = torch.autograd.grad(results, list(leaves.values()), given)
        return dict(zip(leaves, found, strict=True))

    def jvp(self, tangents, layout="contiguous"):
        """The tangent of each float result, from tangents by argument name."""
        with forward_ad.dual_level():
            duals = {}
            for k, tangent in tangents.items():
                primal = self.arguments[k]
                duals[k] = forward_ad.make_dual(primal, placed(tangent, primal.device, layout))
            results = [part for part in parts(self(**duals)) if part.is_floating_point()]
            return [forward_ad.unpack_dual(result).tangent for result in results]
