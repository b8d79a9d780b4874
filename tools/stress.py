"""A seeded differential test: every device against the oracle, over operators, types and layouts.

Each case also checks its gradients, and some their forward-mode derivatives.

make stress ARGS="--results 1000000"
"""

import argparse
import multiprocessing
import random
import sys
import time

import jobs
import torch
from random_cases import CASES, DEVICES, check


def check_seed(seed):
    torch.set_num_threads(1 + seed % 4)
    # A few very large cases use up the room for carries, and exercise every stage of the grid.
    elements = 8_000_000 if seed % 50 == 0 else 600_000 if seed % 5 == 0 else 40_000
    path = jobs.PATHS[seed // 3 % len(jobs.PATHS)] if seed % 3 == 1 else None
    with jobs.paths(path), jobs.float64_speed(random.Random(seed).choice(jobs.FLOAT64_SPEEDS)):
        return sum(check(name, seed, elements) for name in CASES)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=int, default=1_000_000, help="stop after this many")
    parser.add_argument("--seed", type=int, default=1, help="the first seed")
    parser.add_argument("--jobs", type=int, default=min(multiprocessing.cpu_count(), 12))
    options = parser.parse_args()
    results, cases, start = 0, 0, time.monotonic()
    seeds = range(options.seed, options.seed + 10 + options.results // 100)
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        for checked in pool.imap(check_seed, seeds):
            results, cases = results + checked, cases + len(CASES)
            if sys.stderr.isatty():
                print(f"\r{results:,} of {options.results:,}", end="", file=sys.stderr)
            if results >= options.results:
                break
    seconds = time.monotonic() - start
    checked = f"{results:,} results in {cases:,} cases, and their gradients,"
    print(f"\n{checked} agree on {DEVICES} ({seconds:.0f} s)")


if __name__ == "__main__":
    main()
