"""Times each point of a sweep beside eager torch, and prints the cliffs."""

import argparse
import functools
from collections.abc import Callable

import torch

from benchmarks.measure.timing import cold_copies, device_time, wall_time
from benchmarks.sweeps.dims import dim_points
from benchmarks.sweeps.operators import operator_points
from benchmarks.sweeps.shapes import points

CLIFF = 1.25


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweeps", description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--all", action="store_true", help="print every point, not only cliffs")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--dim", action="store_true", help="sweep the layouts of `dim`")
    instead.add_argument("--operators", action="store_true", help="other operators, and training")
    options = parser.parse_args()
    on_cpu = options.device == "cpu"
    timer: Callable[..., float] = (
        functools.partial(wall_time, seconds=0.03) if on_cpu or options.operators else device_time
    )
    ratios = []
    source = dim_points if options.dim else operator_points if options.operators else points
    sweep = source(2**24 if on_cpu else 2**28)
    while True:
        with torch.device(options.device):
            point = next(sweep, None)
        if point is None:
            break
        name, inputs, ours, theirs = point
        # Few copies keep the sweep quick; small inputs then stay in the cache for both sides.
        copies = cold_copies(inputs, most=32)
        our_time, torch_time = timer(ours, copies), timer(theirs, copies)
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
