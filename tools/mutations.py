"""Breaks the rounding and the proofs of exactness one at a time, and checks that a test fails.

The package is built once, with a switch that guards each mutation. The build uses a copy of the
tree, in build/mutations. The mutations of CUDA code run only where there is a GPU.
"""

import argparse
import functools
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from mutation_table import MUTATIONS
from processes import ROOT, python

TREE = ROOT / "build" / "mutations"
NO_MUTATION = -1
SWITCH_HEADER = "exact/portability.h"
# SWITCH goes at the end of SWITCH_HEADER. Each CUDA source has its own mutation_on_device, so each
# source registers a function that sets its copy, and mutate() calls all those functions. The
# host's variables are exported, so that the core and the binding share them.
SWITCH = """
#include <vector>
REDUCE_EXPORT inline int mutation_on_host = -1;
REDUCE_EXPORT inline std::vector<void (*)()> mutation_setters;
extern "C" [[gnu::used]] REDUCE_EXPORT inline void mutate(int number, bool on_cuda) {
  mutation_on_host = number;
  for (auto set : mutation_setters) on_cuda ? set() : void();
}
#ifdef __CUDACC__
static __constant__ int mutation_on_device = -1;
static const auto* mutation_setter = &mutation_setters.emplace_back(
    [] { cudaMemcpyToSymbol(mutation_on_device, &mutation_on_host, sizeof(int)); });
#endif
#ifdef __CUDA_ARCH__
#define MUTATION mutation_on_device
#else
#define MUTATION mutation_on_host
#endif
"""
RUN_MUTATED = """
import ctypes, sys, pytest, torch_reduce
ctypes.CDLL(str(torch_reduce.library_path())).mutate({number}, {on_cuda})
sys.exit(pytest.main(sys.argv[1:]))
"""


def edit(source, change):
    """Rewrites one source in the copy of the tree.

    The source gets the latest modification time of its original and of the mutation scripts, so a
    later run compiles only what has changed.
    """
    path = TREE / "csrc" / source
    time = max(file.stat().st_mtime for file in (path, *Path(__file__).parent.glob("mutation*.py")))
    path.write_text(change(path.read_text()))
    os.utime(path, (time, time))


def with_switch(number, text):
    old, new, is_on = MUTATIONS[number].old, MUTATIONS[number].new, f"MUTATION == {number}"
    statement = f"{{ if ({is_on}) {{ {new} }} else {{ {old} }} }}"
    switched = statement if old.endswith(";") else f"({is_on} ? ({new}) : ({old}))"
    return f'#include "{SWITCH_HEADER}"\n' + text.replace(old, switched)


def build(with_cuda):
    for folder in ("csrc", "tests"):
        shutil.rmtree(TREE / folder, ignore_errors=True)
    ignored = shutil.ignore_patterns(".*", "build", "__pycache__", "*.so")
    shutil.copytree(ROOT, TREE, ignore=ignored, dirs_exist_ok=True)
    edit(SWITCH_HEADER, lambda text: text + SWITCH)
    for number, mutation in enumerate(MUTATIONS):
        edit(mutation.source, functools.partial(with_switch, number))
    python("-m", "build_support", cwd=TREE, TORCH_REDUCE_CUDA=str(int(with_cuda)))


def tests_fail(number, tests, on_cuda):
    """Runs one file of tests on one device, with one mutation switched on."""
    (path,) = TREE.glob(f"tests/*/test_{tests}.py")
    script = RUN_MUTATED.format(number=number, on_cuda=on_cuda)
    selection = ["-m", "not slow", "-k", "cuda" if on_cuda else "not cuda"]
    command = [sys.executable, "-c", script, "-xq", *selection, path]
    environment = os.environ | {"PYTHONPATH": str(TREE)}
    result = subprocess.run(command, cwd=TREE, env=environment, capture_output=True, text=True)
    # Any other exit status, such as that of a crash, says nothing about the mutation.
    statuses = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
    assert result.returncode in statuses and not result.stderr.startswith("Traceback"), result
    return result.returncode == pytest.ExitCode.TESTS_FAILED


def count_missed(mutations):
    runs = [(MUTATIONS.index(m), m.tests, m.is_cuda) for m in mutations]
    controls = sorted({(NO_MUTATION, *run[1:]) for run in runs})
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = pool.map(lambda run: tests_fail(*run), controls + runs)
        for _, tests, _ in controls:
            assert not next(failures), f"test_{tests}.py fails with no mutation"
        missed = 0
        for mutation, is_caught in zip(mutations, failures, strict=True):
            missed += not is_caught
            print(f"{'caught' if is_caught else 'MISSED'}: {mutation.name}", flush=True)
    return missed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of the source's path or the name")
    only = parser.parse_args().only
    chosen = [m for m in MUTATIONS if only in f"{m.source} {m.name}"]
    chosen = [m for m in chosen if torch.cuda.is_available() or not m.is_cuda]
    build(with_cuda=any(m.is_cuda for m in chosen))
    sys.exit(count_missed(chosen))


if __name__ == "__main__":
    main()
