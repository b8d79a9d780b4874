"""Times each point of a sweep beside eager torch, and prints the cliffs."""

import argparse
import functools
import re
from collections.abc import Callable

import torch

from benchmarks.measure.timing import cold_copies, device_time, wall_time
from benchmarks.peers import deterministic
from benchmarks.sweeps.dims import dim_points
from benchmarks.sweeps.operators import operator_points
from benchmarks.sweeps.scatters import scatter_points
from benchmarks.sweeps.shapes import points

CLIFF = 1.25


def parsed_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweeps", description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--all", action="store_true", help="print every point, not only cliffs")
    parser.add_argument("--only", default="", help="time the points whose names match this pattern")
    parser.add_argument("--deterministic", action="store_true", help="time torch in that mode")
    instead = parser.add_mutually_exclusive_group()
    for flag, source, what in [
        ("--dim", dim_points, "the layouts of `dim`"),
        ("--operators", operator_points, "the other operators, and training"),
        ("--scatters", scatter_points, "scatters"),
    ]:
        instead.add_argument(
            flag, dest="source", action="store_const", const=source, help=f"sweep {what}"
        )
    parser.set_defaults(source=points)
    return parser.parse_args()


def main() -> None:
    options = parsed_options()
    on_cpu = options.device == "cpu"
    by_clock = on_cpu or options.source in (operator_points, scatter_points)
    timer: Callable[..., float] = (
        functools.partial(wall_time, seconds=0.03) if by_clock else device_time
    )
    ratios = []
    sweep = options.source(2**24 if on_cpu else 2**28)
    while True:
        with torch.device(options.device):
            point = next(sweep, None)
        if point is None:
            break
        name, inputs, ours, theirs = point
        if not re.search(options.only, name):
            continue
        # Few copies keep the sweep quick; small inputs then stay in the cache for both sides.
        copies = cold_copies(inputs, most=32)
        our_time = timer(ours, copies)
        torch_time = timer(deterministic(theirs) if options.deterministic else theirs, copies)
        ratios.append(our_time / torch_time)
        if options.all or our_time > CLIFF * torch_time:
            print(
                f"{name}: {our_time:.1f} us, torch {torch_time:.1f}, {our_time / torch_time:.2f}x",
                flush=True,
            )
    cliffs = sum(ratio > CLIFF for ratio in ratios)
    print(f"{len(ratios)} points: {sum(r < 1 for r in ratios)} faster, {cliffs} over {CLIFF}x")


if __name__ == "__main__":
    main()
