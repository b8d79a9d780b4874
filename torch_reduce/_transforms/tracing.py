"""Keeps torch.jit.trace from recording the sizes of its example inputs as constants.

In a trace a size is a tensor. torch's built-in operators record where such a number came from, but
a custom operator or a scripted function records only its value.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Node = Any  # of the graph that is being traced
Value = Any  # a node's output


def _inserted(before: Node, kind: str, inputs: list[Value], result_type: Any) -> Value:
    node = torch._C._get_tracing_state().graph().create(kind, inputs, 1)
    return node.insertBefore(before).output().setType(result_type)


def _as_number(before: Node, tensor: Tensor, kind: str, number_type: Any) -> Value:
    value = torch._C._get_value_trace(tensor)  # type: ignore[attr-defined]
    if value.node().kind() == "prim::Constant":  # The tracer may have added it only now.
        value.node().moveBefore(before)
    return _inserted(before, kind, [value], number_type)


def _producer(result: Tensor) -> Node:
    node = torch._C._get_value_trace(result).node()  # type: ignore[attr-defined]
    return node.input().node() if node.kind() == "prim::TupleUnpack" else node


def _connect_input(node: Node, place: int, given: Tensor | Sequence[Tensor]) -> None:
    """Replaces the constant that is input `place` of `node` with the traced value of `given`."""
    if isinstance(given, Tensor) and node.inputsAt(place).type() == torch.FloatType.get():
        value = _as_number(node, given, "aten::Float", torch.FloatType.get())
    elif isinstance(given, Tensor):
        value = _as_number(node, given, "aten::Int", torch.IntType.get())
    else:
        entries = [_as_number(node, each, "aten::Float", torch.FloatType.get()) for each in given]
        value = _inserted(node, "prim::ListConstruct", entries, torch.ListType.ofFloats())
    node.replaceInput(place, value)


@torch.jit.unused
def keep_traced(result: Tensor, name: str, given: Any) -> None:
    """Makes the operator that has just given `result` read its argument `name` from the trace.

    `given` is the value that was passed for that argument, which the schema declares as a number
    or a list of floats. Nothing changes unless `given` is a tensor or a list of tensors, since only
    tensors vary in a trace.
    """
    if torch.jit.is_tracing() and isinstance(given[0] if type(given) is list else given, Tensor):
        node = _producer(result)
        names = [argument.name for argument in torch._C.parse_schema(node.schema()).arguments]
        _connect_input(node, names.index(name), given)


def scripted_call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Records the whole of `function`, with its branches, and not only the path of this call.

    The trace then branches on the sizes, strides and dtypes of each input, as eager code does.
    """
    script = torch.jit.script(function)
    results = script(*arguments)
    node = _producer(results if isinstance(results, Tensor) else results[0])
    for place, (given, wanted) in enumerate(zip(arguments, script.schema.arguments, strict=True)):
        if isinstance(given, Tensor) and torch.IntType.get().isSubtypeOf(wanted.type):
            _connect_input(node, 1 + place, given)  # The node's first input is the function.
    return results
