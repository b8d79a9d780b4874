"""Makes AOTInductor call the operators' shims, which take dtypes as positional integers.

AOTInductor's runtime decodes a dtype argument as another dtype, so float32 would silently become
float64. It also fails on keyword arguments with integer defaults. Every other tracer sees the
public operators.
"""

import sys
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

from torch_reduce import _library  # noqa: F401

# For each operator, the name of its newest shim, which has all of the operator's arguments.
SHIMS: dict[str, str] = torch.ops.reduce._newest_shims()
# The values of c10::ScalarType.
_TYPE_CODES = {
    torch.int64: 4,
    torch.float16: 5,
    torch.float32: 6,
    torch.float64: 7,
    torch.bfloat16: 15,
}


def _is_compiling_ahead_of_time() -> bool:
    # Importing Inductor takes seconds. If it has not been imported, it cannot be running.
    inductor = sys.modules.get("torch._inductor.virtualized")
    return inductor is not None and inductor.V.aot_compilation is True


def _trace(mode: Any, operator: Any, types: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    if not _is_compiling_ahead_of_time():
        return mode.__torch_dispatch__(operator, types, args, kwargs)
    rest = operator._schema.arguments[len(args) :]
    values = [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]
    positional = tuple(_TYPE_CODES[v] if isinstance(v, torch.dtype) else v for v in values)
    shim = getattr(torch.ops.reduce, SHIMS[operator._opname]).default
    return mode.__torch_dispatch__(shim, types, positional, {})


for _name in SHIMS:
    torch.library.register_torch_dispatch(f"reduce::{_name}", FunctionalTensorMode, _trace)
