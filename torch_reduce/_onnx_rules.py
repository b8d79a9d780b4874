"""Each public operator's ONNX rule, or its refusal."""

from collections.abc import Callable

from torch_reduce import _onnx_clouds as clouds
from torch_reduce import _onnx_groups as groups
from torch_reduce._onnx_graph import Value


def _refusal(name: str) -> Callable[..., Value]:
    def refuse(*arguments: Value, **options: Value) -> Value:
        raise NotImplementedError(
            f"reduce::{name} has no form in standard ONNX operators; call it outside the model"
        )

    return refuse


RULES: dict[str, Callable[..., Value]] = {
    "sum": clouds.sum,
    "mean": clouds.mean,
    "bounds": clouds.bounds,
    "covariance": clouds.covariance,
    "gather": groups.gather,
    "group": groups.group,
    "segment": groups.segment,
    "scatter": groups.scatter,
    "group_min": groups.group_min,
    "group_max": groups.group_max,
    "group_softmax": groups.group_softmax,
    **{name: _refusal(name) for name in ("voxelize", "partial", "finish")},
}
