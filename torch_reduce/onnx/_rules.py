"""The table of each operator's ONNX rule, or of its refusal.

torch's exporter passes a rule the schema's positional arguments by position, and its keyword-only
arguments by name.
"""

from collections.abc import Callable

from torch_reduce.onnx import _centering as centering
from torch_reduce.onnx import _clouds as clouds
from torch_reduce.onnx import _covariance as covariance
from torch_reduce.onnx import _derivatives as derivatives
from torch_reduce.onnx import _groups as groups
from torch_reduce.onnx._graph import Value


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
    "covariance": covariance.of_clouds,
    "center": centering.center,
    "normalize": centering.normalize,
    "gather": groups.gather,
    "group": groups.group,
    "segment": groups.segment,
    "scatter": groups.scatter,
    "group_min": groups.group_min,
    "group_max": groups.group_max,
    "group_softmax": groups.group_softmax,
    "group_covariance": covariance.of_groups,
    **{name: _refusal(name) for name in ("voxelize", "partial", "finish", "neighbors", "eigh")},
    "_normals": _refusal("normals"),
    **{
        name: _refusal("voxelize")
        for name in ("_counted_voxelize", "_squared_distances", "_break_ties")
    },
    "_collect": derivatives.collect,
    "_spread": derivatives.spread,
    "_dots": derivatives.dots,
    "_quotient": derivatives.quotient,
    "_extremes": derivatives.extremes,
    "_kept": derivatives.kept,
    "_precise_mean": derivatives.precise_mean,
    "_precise_group_mean": derivatives.precise_group_mean,
    "_transform": covariance.transform,
    "_quadratic": covariance.quadratic,
    "_marked_normalize": centering.marked_normalize,
    "_wide_normalize": centering.wide_normalize,
    "_rescale": centering.rescale,
    "_softmax_slope": derivatives.softmax_slope,
    "_find_ties": derivatives.refuse_ties,
    "_spread_both": derivatives.refuse_ties,
}
