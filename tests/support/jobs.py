"""Runs and plans jobs, and forces routes, below the level of the operators.

The C++ side of these hooks is tests/native/hooks.cpp.
"""

import contextlib
import re
from dataclasses import dataclass, field

import torch
from torch import Tensor

from torch_reduce._library import build_record

HOOKS = torch.ops.reduce_tests
# Each list is in the order of the matching C++ enum.
LAYOUTS = ["padded", "segments", "index"]
TERMS = ["value", "outer"]
COMBINES = ["exact sum", "extremes", "integer sum", "mode"]
EPILOGUES = [None, "covariance", "centering"]
DIVISORS = ["one", "count", "weight", "positive weight"]
FLOAT64_SPEEDS = ["fast", "slow"]
ROUTES = [
    *("check lists", "scatter bins", "scatter extremes", "modes"),
    *("mark rows", "sort", "scatter digits", "lone rows"),
    *("teams", "strided teams", "quad teams", "gathered teams", "extreme teams"),
    *("covariance teams", "centering teams"),
    *("clusters", "strips", "axes", "blocks", "packed blocks"),
]


def code_of(route):
    return 0 if route is None else 1 + ROUTES.index(route)


@dataclass
class Job:
    """Describes a C++ `Job`. `values` is [groups, N, C] for padded groups, and otherwise [N, C]."""

    values: Tensor
    layout: str = "padded"
    groups: int | None = None
    list: Tensor | None = None
    mask: Tensor | None = None
    skip_nonfinite: bool = False
    gather: Tensor | None = None
    term: str = "value"
    center: Tensor | None = None
    weights: Tensor | None = None
    combine: str = "exact sum"
    divide_by: str = "one"
    correction: int = 0
    results: tuple[str, ...] = ("result",)
    dtype: torch.dtype | None = None
    epilogue: str | None = None  # used only by `plan`
    fill: int = field(default=1, init=False)

    def __post_init__(self):
        self.groups = len(self.values) if self.groups is None else self.groups
        self.dtype = self.dtype or self.values.dtype

    def arguments(self, device):
        shape = (self.groups, *[self.values.size(-1)] * (2 if self.term == "outer" else 1))
        special_results = {
            "precise_result": (shape, torch.float64),
            "states": ((*shape, 72), torch.int64),
        }
        arrays = {k: v.to(device) for k, v in vars(self).items() if isinstance(v, Tensor)}
        for name in self.results:
            result_shape, dtype = special_results.get(name, (shape, self.dtype))
            arrays[name] = torch.full(result_shape, 77, dtype=dtype, device=device)
        arrays["fill"] = torch.tensor(self.fill, dtype=self.dtype)
        return arrays, {
            "layout": LAYOUTS.index(self.layout),
            "groups": self.groups,
            "skip_nonfinite": int(self.skip_nonfinite),
            "term": TERMS.index(self.term),
            "combine": COMBINES.index(self.combine),
            "divide_by": DIVISORS.index(self.divide_by),
            "correction": self.correction,
            "epilogue": EPILOGUES.index(self.epilogue),
        }

    def run(self, device):
        arrays, numbers = self.arguments(device)
        HOOKS.run_job(arrays, numbers)
        return [arrays[name] for name in self.results]

    def plan(self, card, forced=None):
        """The routes that the job would take on the GPU that `card` describes. No value is read."""
        codes = HOOKS.plan_job(*self.arguments("cpu"), card, code_of(forced))
        return [ROUTES[code - 1] for code in codes if code]


@contextlib.contextmanager
def float64_speed(speed):
    """Makes CUDA calls take the kernels meant for cards whose float64 is "fast", or "slow"."""
    HOOKS.force_fast_float64(speed == "fast")
    try:
        yield
    finally:
        HOOKS.force_fast_float64(None)


@contextlib.contextmanager
def routes(forced=None):
    """Records the routes that CUDA calls take, and forces the route `forced` where it can be taken.

    The set that this yields is filled when the `with` block exits.
    """
    taken = set()
    HOOKS.swap_routes(code_of(forced))
    try:
        yield taken
    finally:
        bits = HOOKS.swap_routes(0)
        taken.update(route for route in ROUTES if bits >> code_of(route) & 1)


def routes_of_this_card():
    """The routes that can run here. Clusters need Hopper or newer, and a build for such a card."""
    is_built = re.search(r"\b(9|1\d)\.", build_record()["architectures"])
    has_clusters = is_built and torch.cuda.get_device_capability() >= (9, 0)
    return set(ROUTES) - (set() if has_clusters else {"clusters"})
