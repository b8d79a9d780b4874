"""Export to ONNX. Exactness ends there: the graph adds in float64, in the runtime's order."""

from collections.abc import Callable
from typing import Any

import torch


def translation_table() -> dict[Any, Callable[..., Any]]:
    """The `custom_translation_table` for `torch.onnx.export`. It needs onnxscript.

    `voxelize`, `partial`, `finish` and "mode" have no standard form, and are refused by name.
    """
    from torch_reduce.onnx._rules import RULES

    return {getattr(torch.ops.reduce, name).default: rule for name, rule in RULES.items()}
