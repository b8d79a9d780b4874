"""Looks for cliffs: shapes, types and data on which we are slower than eager torch."""

from collections.abc import Iterable, Iterator
from functools import partial

import torch

from benchmarks.cases.case import Function
from benchmarks.measure.timing import Inputs
from benchmarks.measure.training import forward_and_backward

# A name, the inputs, our call and torch's.
Point = tuple[str, Inputs, Function, Function]


def with_training(points: Iterable[Point], differentiated: int = 0) -> Iterator[Point]:
    """Yields each point as it is, and again with the gradient of one input if that is a float."""
    for name, inputs, ours, theirs in points:
        yield name, inputs, ours, theirs
        if not inputs[differentiated].is_floating_point():
            continue
        incoming = torch.randn_like(theirs(*inputs))
        leaves = [x.detach().requires_grad_(k == differentiated) for k, x in enumerate(inputs)]
        steps = [partial(forward_and_backward, function, incoming) for function in (ours, theirs)]
        yield f"train {name}", leaves, steps[0], steps[1]
