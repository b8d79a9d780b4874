"""Sends AOTInductor to the operators' twins, which take plain positional integers.

Its runtime reads a dtype argument as another type, so float32 would silently become float64,
and it fails on integer keyword defaults. Every other tracer sees the public operators.
"""

import sys
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

from torch_reduce import _library  # noqa: F401

# Each operator's newest twin, which has all of its arguments.
_TWINS = {
    "sum": "_aoti_sum_2",
    "mean": "_aoti_mean_2",
    "bounds": "_aoti_bounds",
    "covariance": "_aoti_covariance_2",
    "group_covariance": "_aoti_group_covariance",
    "gather": "_aoti_gather",
    "segment": "_aoti_segment_2",
    "scatter": "_aoti_scatter_2",
    "group_min": "_aoti_group_min",
    "group_max": "_aoti_group_max",
    "finish": "_aoti_finish",
}
# A model that takes a gradient calls these too.
_TWINS |= {
    name: f"_aoti{name}"
    for name in (
        *("_collect", "_spread", "_spread_both", "_dots", "_quotient", "_extremes"),
        *("_precise_mean", "_precise_group_mean", "_transform", "_quadratic"),
    )
}
# The values of c10::ScalarType.
_TYPE_CODES = {
    torch.int64: 4,
    torch.float16: 5,
    torch.float32: 6,
    torch.float64: 7,
    torch.bfloat16: 15,
}


def _is_compiling_ahead_of_time() -> bool:
    # Importing Inductor takes seconds, and if nobody has, it is not running.
    inductor = sys.modules.get("torch._inductor.virtualized")
    return inductor is not None and inductor.V.aot_compilation is True


def _trace(mode: Any, operator: Any, types: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    if not _is_compiling_ahead_of_time():
        return mode.__torch_dispatch__(operator, types, args, kwargs)
    rest = operator._schema.arguments[len(args) :]
    values = [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]
    plain = tuple(_TYPE_CODES[v] if isinstance(v, torch.dtype) else v for v in values)
    twin = getattr(torch.ops.reduce, _TWINS[operator._opname]).default
    return mode.__torch_dispatch__(twin, types, plain, {})


for _name in _TWINS:
    torch.library.register_torch_dispatch(f"reduce::{_name}", FunctionalTensorMode, _trace)
