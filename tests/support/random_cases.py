"""Seeded random calls of each operator, over types and layouts, checked against the oracles."""

import math
import os

import cloud_oracle
import gradient_oracle
import hostile
import numpy as np
import oracle
import torch
from calls import Call, float_arguments
from draws import INTEGERS, MOST_RESULTS, Draw
from neighborhood_cases import eigh_case, neighbors_case, normals_case

import torch_reduce
from torch_reduce._library import WHY_NO_CUDA


def devices():
    if not torch.cuda.is_available() or os.environ.get("TORCH_REDUCE_CUDA") == "0":
        return ["cpu"]
    if WHY_NO_CUDA:
        raise RuntimeError(
            f"there is a GPU, but the build cannot use it, as {WHY_NO_CUDA}; "
            "set TORCH_REDUCE_CUDA=0 to test the CPU alone"
        )
    return ["cpu", "cuda"]


DEVICES = devices()


def via_states(points, reduce, dtype, module=torch_reduce, **choice):
    return module.finish(module.partial(points, **choice), reduce, dtype)


def downsampled(module=torch_reduce, **arguments):
    result = module.voxel_downsample(**arguments)
    return result.points, result.inverse, result.counts


def states_oracle(points, lengths=None, mask=None, skip_nonfinite=False, reduce="sum", dtype=None):
    fill = 0 if reduce == "sum" else float("nan")
    return oracle.column_results(reduce, points, lengths, mask, skip_nonfinite, fill, dtype)


def sum_case(draw):
    shape = [draw.size(draw.elements)]
    for _ in range(draw.pick([0, 0, 1, 2])):
        shape.insert(draw.pick([0, 1]), draw.size(draw.elements // max(int(np.prod(shape)), 1)))
    x = draw.values(tuple(shape), draw.chance(0.15))
    return torch_reduce.sum, oracle.total, {"x": x, "dtype": draw.dtype()}


def mean_case(draw):
    integers = draw.chance(0.1)
    case, shape = draw.clouds(integers=integers)
    if draw.chance(0.3):
        case["weights"] = draw.cloud_weights(shape)
    case |= {
        "keepdim": draw.chance(0.2),
        "fill": draw.pick([None, 0.1]),
        "dtype": draw.dtype(integers),
    }
    return torch_reduce.mean, oracle.mean, case


def dims_case(draw):
    """A sum or mean over `dim`. The data's pattern runs along all the reduced dimensions."""
    rank, integers = draw.pick([1, 2, 2, 3, 3, 3, 4, 4, 5, 6]), draw.chance(0.12)
    order = draw.rng.permutation(rank).tolist()
    reduced = draw.pick(range(1, rank + 1))
    sizes = []
    for place in range(rank - 1, -1, -1):
        most = draw.elements if place < reduced else min(MOST_RESULTS, draw.elements)
        left = most // max(math.prod(sizes), 1)
        size = draw.size(round(left ** (1 if place == 0 else 0.7)))
        size = size or draw.pick([0, *[2] * 9])
        sizes.insert(0, size // 8 * 8 if size >= 8 and draw.chance(0.5) else size)
    rows = draw.rows(math.prod(sizes[:reduced]), sizes[reduced:], integers)
    x = rows.reshape(sizes).movedim(list(range(rank)), order).contiguous()
    dim = [d - draw.pick([0, rank]) for d in order[:reduced]]
    case = {"dim": dim[0] if reduced == 1 and draw.chance(0.5) else dim}
    case["keepdim"] = draw.chance(0.3)
    if draw.chance(0.5):
        return torch_reduce.sum, oracle.total, case | {"x": x, "dtype": draw.dtype()}
    case |= {"points": x, "fill": draw.pick([None, 0.1]), "dtype": draw.dtype(integers)}
    return torch_reduce.mean, oracle.mean, case


def bounds_case(draw):
    integers = draw.chance(0.2)
    case = draw.clouds(integers=integers)[0] | {"keepdim": draw.chance(0.2)}
    return (
        torch_reduce.bounds,
        oracle.bounds,
        case | {"fill": draw.pick([None, 1 if integers else -7])},
    )


def moment_options(draw, integers):
    correction, fill = draw.pick([0, 1, 3, -1]), draw.pick([None, 0.1])
    return {"correction": correction, "fill": fill, "dtype": draw.dtype(integers)}


def covariance_case(draw):
    integers = draw.chance(0.1)
    case, shape = draw.clouds(draw.pick([3, 16]), integers, flat=False)
    if draw.chance(0.3):
        case["weights"] = draw.cloud_weights(shape)
    return torch_reduce.covariance, cloud_oracle.covariance, case | moment_options(draw, integers)


def group_covariance_case(draw):
    integers, trailing = draw.chance(0.1), draw.pick([(), (1,), (2,), (3,), (3,), (3,), (4,), (7,)])
    results = 2 * math.prod(trailing) ** 2
    most = draw.elements // results
    case = {"x": draw.rows(draw.size(most), trailing, integers)} | moment_options(draw, integers)
    if draw.chance(0.5):
        case["order"] = draw.order(len(case["x"]), most)
    rows = len(case.get("order", case["x"]))
    if draw.chance(0.3):
        case["weights"] = draw.rows(rows, (), draw.chance(0.15))
    case |= draw.grouping(rows, results)
    return torch_reduce.group_covariance, cloud_oracle.group_covariance, case


def centering_case(draw):
    draw.elements //= 4  # The oracle is slow here, as it works on one row at a time.
    name = draw.pick(["center", "normalize", "normalize"])
    return getattr(torch_reduce, name), getattr(cloud_oracle, name), draw.clouds(65)[0]


def modes_case(draw):
    x, most = draw.features(integers=True)
    if x.dtype != torch.bool and draw.chance(0.8):
        x = x[torch.from_numpy(draw.rng.integers(0, draw.pick([2, 9]), len(x))) % max(len(x), 1)]
    case = {"x": x, "reduce": "mode", "fill": draw.pick([0, 1]), "dtype": draw.dtype()}
    if draw.chance(0.4):
        case["order"] = draw.order(len(x), most)
    case |= draw.grouping(len(case.get("order", x)), math.prod(x.shape[1:]))
    if "ptr" in case:
        return torch_reduce.segment, oracle.segment, case
    return torch_reduce.scatter, oracle.scatter, case


def states_case(draw):
    case = draw.clouds(integers=draw.chance(0.15))[0]
    case |= {"reduce": draw.pick(["sum", "mean"]), "dtype": draw.dtype(True)}
    return via_states, states_oracle, case


def segment_case(draw):
    case, rows, groups = draw.groups()
    if rows and draw.chance(0.3):
        case["order"] = draw.indices(draw.rng.integers(0, rows, draw.size(rows * 2)))
        rows = len(case["order"])
    return torch_reduce.segment, oracle.segment, case | {"ptr": draw.ptr(rows, groups)}


def scatter_case(draw):
    case, rows, groups = draw.groups()
    case |= {"index": draw.index(rows, groups), "num_groups": groups}
    return torch_reduce.scatter, oracle.scatter, case


def messages_case(draw):
    """segment or scatter with `order`, `weights` or both."""
    integers, is_weighted = draw.chance(0.1), draw.chance(0.75)
    x, most = draw.features(integers)
    reduce = draw.pick(["sum", "sum", "mean"] if is_weighted else ["sum", "mean", "min", "max"])
    dtype = draw.dtype(integers and (is_weighted or reduce == "mean"))
    case = {"x": x, "reduce": reduce, "fill": draw.pick([0, 1]), "dtype": dtype}
    if not is_weighted or draw.chance(0.6):
        case["order"] = draw.order(len(x), most)
    rows, trailing = len(case.get("order", x)), x.shape[1:]
    if is_weighted:
        shape = trailing[: draw.pick(range(len(trailing) + 1))]
        shape = [1 if draw.chance(0.25) else size for size in shape]
        same = x.dtype if x.is_floating_point() and draw.chance(0.5) else None
        case["weights"] = draw.rows(rows, shape, draw.chance(0.15), same)
    case |= draw.grouping(rows, math.prod(trailing))
    if "ptr" in case:
        return torch_reduce.segment, oracle.segment, case
    return torch_reduce.scatter, oracle.scatter, case


def gather_case(draw):
    x, most = draw.features(draw.chance(0.15))
    shape = draw.pick([(), (draw.size(most),), (draw.size(most),), (draw.size(most // 3), 3)])
    index = draw.index(math.prod(shape), len(x)).reshape(shape)
    return torch_reduce.gather, oracle.gather, {"x": x, "index": index, "fill": draw.pick([0, 1])}


def group_case(draw):
    groups = draw.size(draw.elements)
    index = draw.index(draw.size(draw.elements), groups)
    case = {"index": index, "num_groups": draw.pick([groups, groups, None])}
    return torch_reduce.group, oracle.group, case


def group_extremes_case(draw):
    x, most = draw.features(draw.chance(0.15))
    case = {"x": x, "fill": draw.pick([0, 1])}
    if draw.chance(0.4):
        case["order"] = draw.order(len(x), most)
    case |= draw.grouping(len(case.get("order", x)), math.prod(x.shape[1:]))
    if draw.chance(0.5):
        return torch_reduce.group_min, oracle.group_min, case
    return torch_reduce.group_max, oracle.group_max, case


def group_softmax_case(draw):
    x = draw.features()[0]
    if draw.chance(0.4):  # Most hostile values give only zeros and ones.
        x = torch.from_numpy(draw.rng.normal(size=x.shape) * draw.pick([1, 20, 200])).to(x.dtype)
    case = {"x": x} | draw.grouping(len(x), math.prod(x.shape[1:]))
    return torch_reduce.group_softmax, oracle.group_softmax, case


def voxelize_case(draw):
    rows, dimensions = draw.size(draw.elements // 16), draw.pick([1, 2, 3, 3, 4])
    kind = draw.pick(["normal", "offset", "whole", "special"])
    case = {"points": hostile.values(draw.rng, kind, (rows, dimensions), draw.pick(oracle.FLOATS))}
    sizes = [1e-11, 0.01, 0.1, 1.0, 30.0]
    if draw.chance(0.25):
        case["points"] = draw.values((rows, dimensions), dtype=draw.pick(INTEGERS[:-1]))
        sizes = [0.1, 1.0, 7.0, 100.0, 2.0**29 + 1]
    entries = 4 if dimensions == 4 else draw.pick([1, dimensions])
    case["size"] = [draw.pick(sizes) for _ in range(entries)]
    if draw.chance(0.4):
        case["batch"] = draw.indices(draw.rng.integers(-1, 4, rows) * draw.pick([1, 2**28]))
    if draw.chance(0.4):
        case["origin"] = hostile.values(draw.rng, "normal", (dimensions,), draw.pick(oracle.FLOATS))
    return torch_reduce.voxelize, cloud_oracle.voxelize, case


def voxel_steps_case(draw):
    case = voxelize_case(draw)[2]
    if draw.chance(0.5):
        return downsampled, cloud_oracle.voxel_downsample, case
    case["keep"] = draw.pick(["nearest", "nearest", "first"])
    return torch_reduce.voxel_sample, cloud_oracle.voxel_sample, case


CASES = {
    "sum": sum_case,
    "mean": mean_case,
    "bounds": bounds_case,
    "covariance": covariance_case,
    "states": states_case,
    "segment": segment_case,
    "scatter": scatter_case,
    "voxelize": voxelize_case,
    "messages": messages_case,
    "gather": gather_case,
    "group": group_case,
    "group_extremes": group_extremes_case,
    "group_softmax": group_softmax_case,
    "dims": dims_case,
    "group_covariance": group_covariance_case,
    "centering": centering_case,
    "modes": modes_case,
    "voxel_steps": voxel_steps_case,
    "neighbors": neighbors_case,
    "eigh": eigh_case,
    "normals": normals_case,
}
NOT_ROUNDED = {
    *("voxelize", "gather", "group", "group_softmax", "centering", "modes", "voxel_steps"),
    *("neighbors", "eigh", "normals"),
}
BACKWARD = {
    torch_reduce.sum: gradient_oracle.total,
    torch_reduce.mean: gradient_oracle.mean,
    torch_reduce.bounds: gradient_oracle.bounds,
    torch_reduce.covariance: gradient_oracle.covariance,
    torch_reduce.segment: gradient_oracle.segment,
    torch_reduce.scatter: gradient_oracle.scatter,
    torch_reduce.gather: gradient_oracle.gather,
    torch_reduce.group_min: gradient_oracle.group_min,
    torch_reduce.group_max: gradient_oracle.group_max,
    torch_reduce.group_softmax: gradient_oracle.group_softmax,
    # Other tests compare the gradients of these with torch's. Here the gradients only have to
    # have the same bits on every device and in every layout.
    **dict.fromkeys(
        [
            *(torch_reduce.group_covariance, torch_reduce.center, torch_reduce.normalize),
            *(torch_reduce.neighbors, torch_reduce.eigh, torch_reduce.normals),
        ],
        lambda *_, **arguments: {},
    ),
}


def assert_matches(actual, expected, baseline, context):
    """Where the oracle does not fix the bits, `actual` must have the bits of `baseline()`."""
    if isinstance(expected, oracle.Unspecified):
        expected.assert_holds(actual, context)
    is_unspecified = expected is None or isinstance(expected, oracle.Unspecified)
    oracle.assert_same_bits(actual, baseline() if is_unspecified else expected, context)


def check_derivatives(draw, baseline, calls, results):
    """Checks the gradients, and sometimes the JVP, of each of `calls`.

    `baseline` is the call on contiguous CPU tensors. `calls` holds the same call on each device,
    keyed by the text to show if it fails.
    """
    names = draw.some(float_arguments(baseline.arguments))
    if isinstance(results, torch.Tensor):
        incoming = draw.like(results)
    else:
        chosen = draw.some([i for i, part in enumerate(results) if part.is_floating_point()])
        incoming = [draw.like(part) if i in chosen else None for i, part in enumerate(results)]
    saved = {"result": results} if baseline.function is torch_reduce.group_softmax else {}
    expected = BACKWARD[baseline.function](incoming, **baseline.arguments, **saved)
    layout = draw.layout()
    tangents = {k: draw.like(baseline.arguments[k]) for k in names} if draw.chance(0.2) else None
    for context, call in calls.items():
        # A call that will be differentiated may take other kernels.
        oracle.assert_same_bits(call(**call.leaves(names)), results, f"{context}, training")
        for k, gradient in call.gradients(incoming, names, layout).items():
            assert_matches(
                gradient,
                expected.get(k),
                lambda k=k: baseline.gradients(incoming, names)[k],
                f"{context}, gradient of {k} from a {layout} one",
            )
        if tangents:
            actual = call.jvp(tangents, layout)
            oracle.assert_same_bits(actual, baseline.jvp(tangents), f"{context}, JVP along {names}")


def with_wild_order(draw, case):
    """Puts out-of-range entries in `order` where `index` is negative, which is allowed."""
    if "order" not in case or "index" not in case:
        return case
    limits = torch.iinfo(case["order"].dtype)
    wild = draw.pick([-1, len(case["x"]), limits.min, limits.max])
    return case | {"order": case["order"].masked_fill(case["index"] < 0, wild)}


def check(name, seed, elements, devices=DEVICES, derivatives=True):
    """Runs one case and its derivatives on each device, and counts its rounded results."""
    draw = Draw(np.random.default_rng([seed, list(CASES).index(name)]), elements)
    function, reference, case = CASES[name](draw)
    baseline, expected = Call(function, case), reference(**case)
    tensors = {k: v for k, v in case.items() if isinstance(v, torch.Tensor)}
    layouts = {k: draw.layout() for k in tensors}
    described = case | {k: (v.dtype, tuple(v.shape), layouts[k]) for k, v in tensors.items()}
    given = Call(function, with_wild_order(draw, case))
    calls = {
        f"check({name!r}, {seed}, {elements}) on {device}: {described}": given.to(device, layouts)
        for device in devices
    }
    for context, call in calls.items():
        assert_matches(call(), expected, baseline, context)
    if derivatives and function in BACKWARD and float_arguments(case):
        results = baseline() if isinstance(expected, oracle.Unspecified) else expected
        check_derivatives(draw, baseline, calls, results)
    if name in NOT_ROUNDED:
        return 0
    return sum(part.numel() for part in (expected if isinstance(expected, tuple) else [expected]))
