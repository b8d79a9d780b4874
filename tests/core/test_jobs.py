"""Every combination of grouping, terms and outputs is right on each device, or is refused."""

import itertools
import math
from fractions import Fraction

import hostile
import jobs
import numpy as np
import oracle
import pytest
import torch
from oracle import assert_same_bits

FILTERS = [(), ("mask",), ("finite",), ("mask", "finite")]
GROUPINGS = list(itertools.product(["whole", "lengths", "segments", "index"], FILTERS))
# Each entry holds the way to combine, the divisor, the correction and the results.
OUTPUTS = [
    *itertools.product(["exact sum"], jobs.DIVISORS, [0, 2, -1], [("result",)]),
    *itertools.product(["exact sum"], jobs.DIVISORS, [0], [("result", "precise_result")]),
    *itertools.product(jobs.COMBINES, ["one", "count"], [0], [("states",), ("minimum", "maximum")]),
    ("extremes", "one", 0, ("maximum",)),
    ("extremes", "one", 0, ("result",)),
    ("integer sum", "one", 0, ("result",)),
    ("integer sum", "count", 0, ("result",)),
]
TYPES = [*oracle.FLOATS, torch.float32, torch.int16, torch.int64, torch.bool]


def make_job(rng, grouping, terms, outputs, sizes, columns, dtype):
    (layout, filters), (term, gathers, weighs), (combine, divide_by, correction, results) = (
        grouping,
        terms,
        outputs,
    )
    padded = layout in ("whole", "lengths")
    rows = max(sizes) if padded else sum(sizes) + 2
    row_shape = (len(sizes), rows) if padded else (rows,)
    kind = rng.choice(["special" if "finite" in filters else "normal", "cancelling", "special"])
    options = {"skip_nonfinite": "finite" in filters, "groups": len(sizes), "results": results}
    if layout == "lengths":
        options["list"] = torch.tensor(sizes)
    if layout == "segments":
        options["list"] = torch.tensor([1, *sizes]).cumsum(0).int()
    if layout == "index":
        index = np.repeat(np.arange(-1, len(sizes)), [2, *sizes])
        options["list"] = torch.from_numpy(rng.permutation(index) if rng.random() < 0.8 else index)
    if "mask" in filters:
        options["mask"] = hostile.values(rng, "", row_shape, torch.bool)
    source_shape = (*row_shape[:-1], rows + 5 * gathers, columns)
    if gathers:
        options["gather"] = torch.from_numpy(rng.integers(0, rows + 5, rows))
    if term == "outer":
        options["center"] = torch.from_numpy(rng.normal(size=(len(sizes), columns)))
    if weighs:
        weight_kind = rng.choice(["whole", "whole", "normal", "cancelling", "special"])
        weight_type = TYPES[rng.integers(len(TYPES))]
        options["weights"] = hostile.values(rng, weight_kind, (*row_shape, 1), weight_type)[..., 0]
    if combine == "integer sum":
        options["dtype"] = torch.int64
    elif (combine == "exact sum" and not dtype.is_floating_point) or rng.random() < 0.2:
        options["dtype"] = oracle.FLOATS[rng.integers(4)]
    values = hostile.values(rng, kind, source_shape, dtype)
    ways = {"combine": combine, "divide_by": divide_by, "correction": correction, "term": term}
    return jobs.Job(values, "padded" if padded else layout, **ways, **options)


def is_refused(job):
    """Whether the table of refusals in docs/architecture.md has this job."""
    bare = job.term == "value" and job.weights is None
    return (
        (job.layout == "index" and (job.mask is not None or job.skip_nonfinite))
        or (job.layout == "padded" and job.gather is not None)
        or ("weight" in job.divide_by and job.weights is None)
        or (job.divide_by == "one" and job.correction != 0)
        or (job.combine != "exact sum" and not (bare and job.divide_by == "one"))
        or (job.combine == "integer sum" and job.values.is_floating_point())
        or ("states" in job.results and (job.divide_by, job.combine) != ("one", "exact sum"))
        or ("maximum" in job.results) != (job.combine == "extremes")
    )


def kept_rows(job, group):
    """The values of a group's kept rows as a tensor, and their weights as an array."""

    def for_group(tensor):
        return oracle.on_host(tensor[group] if job.layout == "padded" else tensor)

    values = for_group(job.values) if job.gather is None else for_group(job.values)[job.gather]
    numbers = torch.arange(len(values))
    if job.layout == "padded":
        kept = numbers < (len(values) if job.list is None else job.list[group])
    elif job.layout == "segments":
        kept = (job.list[group] <= numbers) & (numbers < job.list[group + 1])
    else:
        kept = job.list == group
    if job.mask is not None:
        kept &= for_group(job.mask)
    if job.skip_nonfinite:
        kept &= values.isfinite().all(1)
    weights = torch.ones(len(values)) if job.weights is None else for_group(job.weights)
    return values[kept], oracle.as_array(weights[kept])


def quotient(job, total, weights, dtype, fill):
    by_weight = "weight" in job.divide_by
    whole = oracle.exact_sum(weights) if by_weight else len(weights)
    if isinstance(whole, float):
        return math.nan
    divisor = 1 if job.divide_by == "one" else whole - job.correction
    if whole == 0 or divisor == 0 or (divisor < 0 and job.divide_by != "weight"):
        return fill
    if isinstance(total, float):
        return total if divisor > 0 else -total
    return oracle.round_to(total / divisor, dtype)


def state(total, count):
    if isinstance(total, float):
        return [0] * 68 + [math.isnan(total), total > 0, total < 0, count]
    rest, limbs = int(total * Fraction(2) ** 1088), []
    for _ in range(68):
        limbs.append((rest + 2**31) % 2**32 - 2**31)
        rest = (rest - limbs[-1]) >> 32
    return [*limbs, 0, 0, 0, count]


def expected_results(job):
    found = {name: [] for name in job.results}
    for group in range(job.groups):
        rows, weights = kept_rows(job, group)
        if job.combine != "exact sum":
            for column, name in itertools.product(oracle.rows_of(rows, job.dtype).T, found):
                reduce = "sum" if name == "result" else name[:3]
                found[name].append(oracle.combine(column, reduce, job.dtype, job.fill))
            continue
        with np.errstate(all="ignore"):
            terms = oracle.as_array(rows).T
            if job.term == "outer":
                offsets = terms - job.center[group].numpy()[:, None]
                terms = [a * b for a in offsets for b in offsets]
            totals = [oracle.exact_sum(weights * column) for column in terms]
        for total, name in itertools.product(totals, found):
            rounding = (job.dtype, job.fill) if name == "result" else (torch.float64, math.nan)
            found[name].append(
                state(total, len(rows))
                if name == "states"
                else quotient(job, total, weights, *rounding)
            )
    blanks = job.arguments("cpu")[0]
    return [oracle.as_tensor(found[n], blanks[n].dtype, blanks[n].shape) for n in found]


def walk(grouping, sizes, columns, seed):
    """Yields a job for each combination of terms and outputs."""
    rng = np.random.default_rng([GROUPINGS.index(grouping), seed])
    all_terms = itertools.product(jobs.TERMS, [False, True], [False, True])
    for terms, outputs in itertools.product(all_terms, OUTPUTS):
        # Values with no formula and no weights have tuned code for each type.
        is_bare = terms[0] == "value" and not terms[2]
        for dtype in dict.fromkeys(TYPES if is_bare else [TYPES[rng.integers(len(TYPES))]]):
            yield make_job(rng, grouping, terms, outputs, sizes, columns, dtype)


def paths_to_force(job):
    """One path for each distinct plan. A plan ends at a pre-pass, so a few others are drawn too."""
    distinct = {tuple(job.plan(jobs.CARDS["H100"], path)): path for path in jobs.PATHS}
    return [None, *distinct.values(), *(jobs.PATHS[k] for k in torch.randperm(len(jobs.PATHS))[:4])]


@pytest.mark.parametrize("grouping", GROUPINGS, ids=lambda g: "-".join([g[0], *g[1]]))
@pytest.mark.parametrize(("sizes", "columns"), [([0, 1, 2, 3, 40], 4), ([2500, 0, 7, 1], 3)])
def test_the_whole_product(grouping, sizes, columns, device):
    for job in walk(grouping, sizes, columns, columns):
        if is_refused(job):
            with pytest.raises(RuntimeError, match="job refused"):
                job.run(device)
            continue
        expected = expected_results(job)
        for path in paths_to_force(job) if device == "cuda" else [None]:
            with jobs.paths(path):
                actual = job.run(device)
            assert_same_bits(actual, expected, f"{path}: {describe(job)}")


@pytest.mark.parametrize(("term", "expected"), [("value", 7.0), ("outer", 49.0)])
@pytest.mark.parametrize("gathers", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_weights_that_cancel_past_any_interval(term, expected, gathers, dtype, device):
    values = torch.tensor([5, 5, math.nan, 7, 5, 5], dtype=dtype)[:, None]
    weights = torch.tensor([2.0**100, 1, math.nan, 2.0**-100, -(2.0**100), -1], dtype=dtype)
    job = jobs.Job(values, "segments", 1, torch.tensor([0, 6]), ~weights.isnan(), term=term)
    job.weights, job.divide_by = weights, "weight"
    if gathers:
        job.values, job.gather = values.flip(0), torch.arange(6).flip(0)
    if term == "outer":
        job.center = torch.zeros(1, 1, dtype=torch.float64)
    assert_same_bits(job.run(device)[0].squeeze(), torch.tensor(expected, dtype=dtype))


@pytest.mark.parametrize("columns", [1, 2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_finite_rows_that_cancel_past_any_interval(columns, dtype, device):
    column = torch.tensor([2.0**100, 1, math.nan, 5 * 2.0**-100, -(2.0**100), -1], dtype=dtype)
    job = jobs.Job(column[None, :, None].repeat(1, 1, columns), skip_nonfinite=True)
    job.divide_by = "count"
    assert_same_bits(job.run(device)[0], torch.full((1, columns), 2.0**-100, dtype=dtype))


def describe(job):
    return {k: v.dtype if torch.is_tensor(v) else v for k, v in vars(job).items() if v is not None}


@pytest.mark.parametrize("layout", ["segments", "index"])
def test_long_groups_on_several_threads(layout, device, threads):
    threads(3)
    rng = np.random.default_rng(0)
    grouping = layout, ("mask", "finite") if layout == "segments" else ()
    for outputs in [
        ("exact sum", "positive weight", 1, ("result", "precise_result")),
        ("exact sum", "one", 0, ("states",)),
    ]:
        terms = "outer", True, True
        job = make_job(rng, grouping, terms, outputs, [3, 70_000, 0], 2, torch.float32)
        assert_same_bits(job.run(device), expected_results(job), describe(job))


@pytest.mark.parametrize(
    "change",
    [
        {"term": "outer"},
        {"center": torch.zeros(1, 3).double()},
        {"term": "outer", "values": torch.ones(1, 2, 17), "center": torch.zeros(1, 17).double()},
        {"dtype": torch.int64},
        {"results": ()},
        {"layout": "segments", "values": torch.ones(2, 3)},
        {"layout": "index", "values": torch.ones(2, 2, 3), "list": torch.tensor([0, 1])},
        {"mask": torch.ones(1, 2)},
        {"divide_by": "count", "correction": -(2**63)},
        {"results": ("result", "states")},
        {"weights": torch.ones(1, 2), "divide_by": "weight", "correction": 2**53 + 1},
    ],
)
def test_jobs_that_lack_a_part_or_have_one_too_many(change, device):
    with pytest.raises(RuntimeError, match="job refused"):
        jobs.Job(**{"values": torch.ones(1, 2, 3)} | change).run(device)
