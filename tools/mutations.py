"""Breaks the rounding and the proofs of exactness one at a time, and sees the quick tests fail.

Works on a copy of the tree. Mutations of CUDA code run only where there is a GPU.
"""

import argparse
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from processes import ROOT, python

QUICK = [
    *(f"tests/core/test_{name}.py" for name in ("rounding", "float_mode", "vector_loops")),
    *(f"tests/operators/test_{name}.py" for name in ("sum_and_mean", "dims", "groups", "messages")),
    *(f"tests/operators/test_{name}.py" for name in ("centring", "covariance", "voxels")),
    *(f"tests/core/test_{name}.py" for name in ("cpu", "differential", "routes", "jobs")),
]
# The file under csrc, a piece of it, and what replaces that piece.
MUTATIONS = {
    "ties away from even": ("exact/rounding.h", "(past_half || (kept & 1) != 0)", "true"),
    "no sticky bit": ("exact/rounding.h", "past_half = sticky || ", "past_half = "),
    "no round-to-odd": ("exact/estimate.h", "sum.low != 0 && (bits & 1) == 0", "false"),
    "estimate forgets its error": ("exact/estimate.h", "error += fabs(second.low);", ""),
    "no margin": ("exact/estimate.h", "margin = exact ? 0 :", "margin = true ? 0 :"),
    "any count rounds twice": (
        "exact/estimate.h",
        "count < SmallCount::kLimit) {",
        "count < INT32_MAX) {",
    ),
    "halves round twice": ("exact/rounding.h", "fabs(value), power", "1.0 * fabsf(value), power"),
    "inexact flag ignored": ("cpu/float_mode.h", "leaves_flag_clear(output, work) &&", "work(),"),
    "rough sums err once": ("cpu/simd/table.h", "static_cast<double>(rows) * ", ""),
    "lanes forget their error": ("cpu/simd/lane_states.h", "error += sizes_of(second.low);", ""),
    "inexact lanes fill exact sums": ("cpu/summing.h", "(sum.error == 0)", "(sum.error < 1e300)"),
    "subnormals flushed": ("cpu/float_mode.h", "_mm_setcsr(kDefault);", "{}"),
    "products have no margin": ("cpu/simd/run_results.h", "* 0x1p-51;", "* 0;"),
    "quotients have no margin": ("cpu/simd/run_results.h", "* 0x1p-50;", "* 0;"),
    "any weight divides": (
        "cpu/simd/run_results.h",
        "is_bounded = doubt",
        "is_bounded = 1 || doubt",
    ),
    "covariances have no margin": ("cpu/simd/outer_products.h", "* 0x1p-53 *", "* 0 *"),
    "a run's ends always agree": ("cpu/simd/run_results.h", "if (any == 0) return", "return"),
    "a run rounds down twice": ("cpu/simd/short_groups.h", "Direction::kUp", "Direction::kDown"),
    "tables round down twice": ("cpu/group_tables.cpp", "(highs ? *highs : lows)", "lows"),
    "tables merge exactly": ("cpu/group_tables.cpp", "exact && are_exact_", "are_exact_"),
    "small squares underflow": ("job/centring.h", "size < 0x1p-900", "size < 0"),
    "radii round to nearest": ("job/centring.h", "< distance ? 1 : 0", "< distance ? 0 : 0"),
    "integer cells round": ("job/voxel_grid.h", ") >= kIntegerLimit &&", ") < 0 &&"),
    "inexact sums give centres": (
        "cuda/kernels/covariance_teams.cu",
        "is_settled &= !(sum.low < sum.high);",
        "",
    ),
    "open products count as settled": (
        "cuda/kernels/covariance_teams.cu",
        "open |= rounded.decided ? 0U : 1U << k;",
        "",
    ),
    "open centroids count as settled": (
        "cuda/kernels/centring.cu",
        "open |= mean.decided ? 0U : 1U << (first + slot);",
        "",
    ),
    "products round to nearest": (
        "cuda/accumulate/bracket.cuh",
        "low = __fma_rd(a, b, low);",
        "low = __fma_ru(a, b, low);",
    ),
    "window drops its rests": (
        "cuda/accumulate/window.cuh",
        "    return true;\n  }\n\n  template <class OwnBins>",
        "    return false;\n  }\n\n  template <class OwnBins>",
    ),
    "slices overflow": (
        "cuda/accumulate/window.cuh",
        "bundles_left_ = kBundleBudget;",
        "bundles_left_ = 1 << 30;",
    ),
    "bins never carry": (
        "cuda/accumulate/window.cuh",
        "if (additions_ < own.carry_budget()) return;",
        "return;",
    ),
    "bracket always decides": (
        "cuda/accumulate/bracket.cuh",
        "low == high || bits == count",
        "true || bits == count",
    ),
    "bracket of a sum always decides": (
        "cuda/accumulate/bracket.cuh",
        "low == high || bits == round_to",
        "true || bits == round_to",
    ),
    "float64 sums always decide": (
        "cuda/accumulate/bracket.cuh",
        " && bits == round_sum(head, errors.low, kind)",
        "",
    ),
    "float64 means always decide": (
        "cuda/accumulate/bracket.cuh",
        "low == high || mean ==",
        "true || mean ==",
    ),
    "open strips count as settled": ("cuda/kernels/strips.cu", "open = !rounded.decided;", ""),
    "open axes count as settled": (
        "cuda/kernels/axes.cu",
        "(kWholeWarp, open != 0)) redo",
        "(kWholeWarp, false)) redo",
    ),
    "a warp's exact sum never carries": (
        "cuda/accumulate/team.cuh",
        "    Ops::carry(bin(0));\n",
        "",
    ),
    "fixed point hides lost bits": (
        "cuda/kernels/scatter_digits.cu",
        "if (low != rint(low)) *table.failed = 1;",
        "",
    ),
}


def status_of_quick_tests(tree, on_cuda):
    os.environ["TORCH_REDUCE_CUDA"] = str(int(on_cuda))
    python("setup.py", "build_ext", "--inplace", cwd=tree)
    selection = ["-m", "not slow and not huge", "-k", "cuda" if on_cuda else "not cuda"]
    command = [sys.executable, "-m", "pytest", "-xq", *selection, *QUICK]
    return subprocess.run(command, cwd=tree, capture_output=True).returncode


@functools.cache
def require_passing(tree, on_cuda):
    assert status_of_quick_tests(tree, on_cuda) == 0, "the tests fail with no mutation"


def is_caught(tree, file, old, new):
    on_cuda = file.startswith("cuda/")
    require_passing(tree, on_cuda)
    path = tree / "csrc" / file
    original = path.read_text()
    assert original.count(old) == 1, f"{file} must hold this exactly once: {old}"
    path.write_text(original.replace(old, new))
    status = status_of_quick_tests(tree, on_cuda)
    path.write_text(original)
    # Any other status says nothing about the mutation.
    assert status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED), f"pytest gave {status}"
    return status == pytest.ExitCode.TESTS_FAILED


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of the file's path or the name")
    only = parser.parse_args().only
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        tree = shutil.copytree(
            ROOT, Path(folder, "tree"), ignore=shutil.ignore_patterns(".*", "build")
        )
        for name, mutation in MUTATIONS.items():
            runs_here = torch.cuda.is_available() or not mutation[0].startswith("cuda/")
            if runs_here and only in f"{mutation[0]} {name}":
                caught = is_caught(tree, *mutation)
                missed += not caught
                print(f"{'caught' if caught else 'MISSED'}: {name}", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
