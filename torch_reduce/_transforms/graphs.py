"""What a recorded graph may take from its example inputs, and what it must work out when it runs.

torch.compile checks every assumption before it reuses a graph. torch.export checks sizes but no
strides, and make_fx checks nothing. `tracing.py` has what torch.jit.trace needs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils._pytree import tree_leaves


@torch.jit.unused
def may_be_recorded() -> bool:
    """Whether a compiler, a tracer or any dispatch mode sees the operators that are called."""
    return torch.compiler.is_compiling() or torch._C._is_tracing() or is_in_torch_dispatch_mode()


@torch.jit.unused
def is_exporting() -> bool:
    """Whether torch.export is running.

    In the versions of torch that have `_is_exporting_flag`, Dynamo may take torch's
    `is_exporting()` to be true under torch.compile as well, so the flag is read too.
    """
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def _fx_tracer() -> Any:
    """The tracer of make_fx or of a non-strict export, or None."""
    if torch.compiler.is_dynamo_compiling() or not may_be_recorded():
        return None
    # This import takes a second, which eager programs should not pay.
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode = get_proxy_mode()
    return None if mode is None else mode.tracer


def is_in_make_fx() -> bool:
    if torch.compiler.is_compiling() or not is_in_torch_dispatch_mode():
        return False
    return _fx_tracer() is not None


def require_example_shapes(*tensors: Tensor | None) -> None:
    """Makes a graph from make_fx fail on inputs whose shapes differ from the example's.

    The caller chooses its code by these shapes, and make_fx would not check them.
    """
    if not is_in_make_fx():
        return
    for tensor in tensors:
        if tensor is not None:
            for dim, size in enumerate(tensor.shape):
                # `split` fails if the dimension has any other size. torch's assertion on a tensor's
                # shape would not take a symbolic size.
                tensor.split([size], dim)


@torch.jit.unused
def _holds_for_all_sizes(condition: bool) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def surely(condition: bool) -> bool:
    """Whether `condition` is true. On symbolic sizes it must hold for all, not only the example."""
    if torch.jit.is_scripting():
        return condition
    return _holds_for_all_sizes(condition) if isinstance(condition, torch.SymBool) else condition


@torch.jit.unused
def _guarded(condition: bool) -> bool:
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def surely_or_guarded(condition: bool) -> bool:
    """Like `surely`, but torch.compile goes by its example, and compiles again when that changes.

    A condition on a size that comes from the data has no example, and counts as false.
    """
    if torch.jit.is_scripting():
        return condition
    return _guarded(condition) if torch.compiler.is_dynamo_compiling() else surely(condition)


def _node_of(tensor: Tensor, tracer: Any) -> Node | None:
    from torch.fx.experimental.proxy_tensor import get_proxy_slot

    slot: Any = get_proxy_slot(tensor, tracer, None)
    return None if slot is None else slot.proxy.node


def _comes_from_input(last: Node, through: Callable[[Node], bool]) -> bool:
    """Whether a path from an input of the graph to `last` has only nodes that `through` accepts."""
    waiting, seen = [last], {last}
    while waiting:
        node = waiting.pop()
        if through(node):
            if node.op == "placeholder":
                return True
            waiting += set(node.all_input_nodes) - seen
            seen.update(node.all_input_nodes)
    return False


def _may_be_expanded(node: Node) -> bool:
    return "val" not in node.meta or any(
        surely(stride == 0) and not surely(size == 1)
        for value in tree_leaves(node.meta["val"])
        if isinstance(value, Tensor)
        for size, stride in zip(value.shape, value.stride(), strict=True)
    )


@torch.jit.unused
def stays_expanded(tensor: Tensor) -> bool:
    """Whether each stride of 0 in `tensor` stands for repeated values whenever this code runs.

    In a graph that checks no strides, that holds only if the graph itself expands the tensor.
    """
    if torch.compiler.is_dynamo_compiling():
        # Dynamo offers no graph to inspect, so the strides are trusted unless this is an export.
        return not is_exporting()
    tracer = _fx_tracer()
    if tracer is None:
        return True
    node = _node_of(tensor, tracer)
    return node is not None and not _comes_from_input(node, _may_be_expanded)


def varies_with_inputs(tensor: Tensor) -> bool:
    """Whether a graph of make_fx or torch.export computes `tensor` from its inputs."""
    tracer = _fx_tracer()
    node = None if tracer is None else _node_of(tensor, tracer)
    return node is not None and _comes_from_input(node, lambda _: True)


def largest_size(sizes: Tensor) -> int:
    """The largest entry of `sizes`, or 0, as a size that a recorded graph computes on each run.

    Reading the entry waits for the device.
    """
    largest = torch.nn.functional.pad(sizes.flatten(), (1, 0)).max()
    if torch.jit.is_scripting():
        return int(largest)
    # In a trace every size is a tensor, as `x.size(0)` is.
    if torch.jit.is_tracing():
        return largest  # type: ignore[return-value]
    size: int = largest.item()  # type: ignore[assignment]
    if may_be_recorded():
        torch._check(size >= 0)
    return size
