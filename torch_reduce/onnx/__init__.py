"""Export to ONNX.

An exported graph is not exact: it adds in float64, in the order that the runtime chooses.
"""

from collections.abc import Callable
from typing import Any

import torch


def translation_table() -> dict[Any, Callable[..., Any]]:
    """The `custom_translation_table` for `torch.onnx.export`. It needs onnxscript.

    `voxelize`, `neighbors`, `eigh`, `normals`, `partial`, `finish` and "mode" have no equivalent in
    standard ONNX operators. Exporting one of them raises an error that names it.
    """
    from torch_reduce.onnx._rules import RULES

    return {getattr(torch.ops.reduce, name).default: rule for name, rule in RULES.items()}
