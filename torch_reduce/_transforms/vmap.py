"""The vmap rules.

Each rule serves the whole batch in one call, and finds the operator's arguments by their names in
its schema.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_reduce._transforms.joining import (
    CLOUDS,
    INDEX,
    PTR,
    joined_clouds,
    joined_index,
    joined_order,
    joined_ptr,
    rows_within_sample,
)

Arguments = dict[str, Any]
Batched = tuple[list[Tensor], int]  # the results, and the dimension that holds their batch
_LISTS = ("list", "index", "ptr", "order")


def _run(name: str, arguments: Arguments) -> list[Tensor]:
    results = getattr(torch.ops.reduce, name).default(**arguments)
    return [results] if isinstance(results, Tensor) else list(results)


class _Call:
    """A call under vmap, with every argument by name."""

    def __init__(self, name: str, size: int, given: Arguments, dims: dict[str, int]) -> None:
        self.name, self.size, self.given, self.dims = name, size, given, dims
        # Running one sample as meta tensors raises the errors of an unbatched call, and gives the
        # shapes of the results.
        sample = {
            key: torch.empty(value.shape[1:], dtype=value.dtype, device="meta")
            for key, value in self.batch_at(0).items()
            if isinstance(value, Tensor)
        }
        self.shapes = [result.shape for result in _run(name, given | sample)]

    def batch_at(self, place: int, but: tuple[str, ...] = ()) -> Arguments:
        """The arguments, with each tensor as a view that has a batch dimension at `place`.

        The arguments that `but` names stay as they are.
        """
        moved = dict(self.given)
        for key, value in self.given.items():
            if isinstance(value, Tensor) and key not in but:
                dim = self.dims.get(key)
                batch = value.expand(self.size, *value.shape) if dim is None else value
                moved[key] = batch.movedim(dim or 0, place)
        if "shape" in moved:
            moved["shape"] = [*moved["shape"][:place], self.size, *moved["shape"][place:]]
        return moved

    def unflattened(self, results: list[Tensor]) -> list[Tensor]:
        pairs = zip(results, self.shapes, strict=True)
        return [result.reshape((self.size, *shape)) for result, shape in pairs]


def _lined_up(batch: Tensor, rank: int) -> Tensor:
    """Gives an argument that broadcasts from the right `rank` dimensions, with its batch first."""
    while batch.dim() < rank:
        batch = batch.unsqueeze(1)
    return batch


def _clouds(call: _Call) -> Batched:
    """The rule for padded clouds, which treats the batch as one more leading dimension."""
    arguments = call.batch_at(0)
    if "points" in arguments:
        if arguments["points"].dim() == 2:
            arguments["points"] = arguments["points"].unsqueeze(-1)
        for key in ("mask", "weights"):
            if arguments.get(key) is not None:
                arguments[key] = _lined_up(arguments[key], arguments["points"].dim() - 1)
    return call.unflattened(_run(call.name, arguments)), 0


def _joined_groups(call: _Call) -> Batched:
    """The rule that puts the samples' rows and groups one after another, under one index."""
    batch = call.batch_at(0)
    rows = batch["num_rows"] if "num_rows" in batch else batch["x"].size(1)
    order = batch.get("order")
    sources = None if order is None else joined_order(order, rows)
    ptr = batch["list"] if batch.get("form") == PTR else batch.get("ptr")
    if ptr is None:
        by_group = batch.get("shares", batch.get("centre"))
        groups = batch["num_groups"] if by_group is None else by_group.size(1)
        index = joined_index(batch["list" if "list" in batch else "index"], groups)
    else:
        groups = ptr.size(1) - 1
        index = joined_ptr(ptr, rows if order is None else order.size(1))
        if sources is not None:
            # With offsets, the whole order must be good, but an index has only that of its groups
            # checked. So a member with a bad entry joins a group.
            index = torch.where(sources < 0, 0, index)
    joined = {
        "form": INDEX,
        "list": index,
        "index": index,
        "ptr": None,
        "order": sources,
        "num_groups": call.size * groups,
        "num_rows": call.size * rows,
    }
    for key, value in batch.items():
        if key == "shape":
            joined[key] = [value[0] * value[1], *value[2:]]
        elif key not in joined:
            joined[key] = value.flatten(0, 1) if isinstance(value, Tensor) else value
    name = "scatter" if call.name == "segment" else call.name
    results = call.unflattened(_run(name, {key: joined[key] for key in _argument_names(name)}))
    if name in ("group_min", "group_max") or batch.get("first"):
        results[-1] = rows_within_sample(results[-1], rows)
    return results, 0


def _groups(call: _Call) -> Batched:
    if call.given.get("form") == CLOUDS:
        return _clouds(call)
    # If all samples share their lists, the batch can be treated as more columns. That does not work
    # with ties, whose bits are packed across the columns of a row.
    has_ties = call.name == "_extremes" or call.given.get("ties") is not None
    if has_ties or any(key in call.dims for key in _LISTS):
        return _joined_groups(call)
    return _run(call.name, call.batch_at(1, but=_LISTS)), 1


def _whole_rows(call: _Call) -> Batched:
    """The rule for operators whose columns interact, so that the batch cannot be more columns."""
    return _clouds(call) if call.given.get("form") == CLOUDS else _joined_groups(call)


def _gather(call: _Call) -> Batched:
    if "x" not in call.dims:
        return _run("gather", call.batch_at(0, but=("x",))), 0
    if "index" not in call.dims:
        return _run("gather", call.batch_at(1, but=("index",))), call.given["index"].dim()
    batch = call.batch_at(0)
    x, index = batch["x"].flatten(0, 1), joined_index(batch["index"], batch["x"].size(1))
    return call.unflattened(_run("gather", batch | {"x": x, "index": index})), 0


def _group(call: _Call) -> Batched:
    index, groups = call.batch_at(0)["index"].long(), call.given["num_groups"]
    # Each sample gets one more group, for its rows with a negative entry. An entry that was too
    # large is moved past that group, so that the operator still refuses it.
    index = torch.where(index < 0, groups, torch.where(index < groups, index, groups + 1))
    order, ptr = torch.ops.reduce.group(joined_index(index, groups + 1), call.size * (groups + 1))
    return [
        rows_within_sample(result, index.size(1)) for result in call.unflattened([order, ptr[:-1]])
    ], 0


def _over_dims(call: _Call) -> Batched:
    """The rule for a sum or mean over `dim`, which keeps the batch as one more dimension."""
    arguments, name = call.batch_at(0), _argument_names(call.name)[0]
    if arguments[name].dim() == 1:
        arguments[name] = arguments[name].unsqueeze(1)
    rank = arguments[name].dim() - 1
    arguments["dim"] = [1 + dim % rank for dim in arguments["dim"] or range(rank)]
    return call.unflattened(_run(call.name, arguments)), 0


def _mean(call: _Call) -> Batched:
    return _clouds(call) if call.given["dim"] is None else _over_dims(call)


def _search(call: _Call) -> Batched:
    """The rule for neighbours and normals, in which each sample's clouds stay apart."""
    arguments = call.batch_at(0)
    points, viewpoint = arguments["points"], arguments.get("viewpoint")
    if viewpoint is not None:
        arguments["viewpoint"] = _lined_up(viewpoint, points.dim()).expand(points.shape)
    if arguments["batch"] is None:
        return _run(call.name, arguments), 0
    names = [key for key in ("batch", "query_batch") if arguments.get(key) is not None]
    arguments |= dict(zip(names, joined_clouds([arguments[key] for key in names]), strict=True))
    joined = {k: v.flatten(0, 1) if isinstance(v, Tensor) else v for k, v in arguments.items()}
    results = call.unflattened(_run(call.name, joined))
    if call.name == "neighbors":
        results[0] = rows_within_sample(results[0], points.size(1))
    return results, 0


def _argument_names(operator: str) -> list[str]:
    return [each.name for each in getattr(torch.ops.reduce, operator).default._schema.arguments]


def _register(rule: Callable[[_Call], Batched], name: str) -> None:
    schema = getattr(torch.ops.reduce, name).default._schema
    defaults = {argument.name: argument.default_value for argument in schema.arguments}

    def by_name(info: Any, dims: tuple[Any, ...], *values: Any, **options: Any) -> tuple[Any, int]:
        # The dispatcher leaves off the last arguments where they have their defaults.
        given = defaults | dict(zip(defaults, values, strict=False)) | options
        batched = {k: dim for k, dim in zip(defaults, dims, strict=False) if isinstance(dim, int)}
        results, dim = rule(_Call(name, info.batch_size, given, batched))
        return (results[0] if len(results) == 1 else tuple(results)), dim

    torch.library.register_vmap(f"reduce::{name}", by_name)


for _name in (
    *("bounds", "covariance", "center", "normalize", "partial", "finish", "eigh"),
    *("_kept", "_precise_mean", "_quotient", "_spread_both", "_find_ties"),
    *("_marked_normalize", "_wide_normalize", "_rescale"),
):
    _register(_clouds, _name)
for _name in (
    *("segment", "scatter", "group_min", "group_max", "group_softmax"),
    *("_collect", "_dots", "_extremes", "_precise_group_mean", "_softmax_slope", "_spread"),
):
    _register(_groups, _name)
for _name in ("group_covariance", "_transform", "_quadratic"):
    _register(_whole_rows, _name)
for _name in ("neighbors", "_normals"):
    _register(_search, _name)
_register(_gather, "gather")
_register(_group, "group")
_register(_over_dims, "sum")
_register(_mean, "mean")
