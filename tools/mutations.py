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
    "tests/core/test_narrow_sums.py",
    *(f"tests/operators/test_{name}.py" for name in ("sum_and_mean", "dims", "groups", "messages")),
    *(f"tests/operators/test_{name}.py" for name in ("centering", "covariance", "voxels")),
    "tests/operators/test_weights.py",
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
    "lanes forget their error": (
        "cpu/simd/lane_states.h",
        "error += magnitudes_of(second.low);",
        "",
    ),
    "inexact lanes fill exact sums": ("cpu/summing.h", "(sum.error == 0)", "(sum.error < 1e300)"),
    "subnormals flushed": ("cpu/float_mode.h", "_mm_setcsr(kDefault);", "{}"),
    "products have no margin": ("cpu/simd/run_results.h", "* 0x1p-51;", "* 0;"),
    "quotients have no margin": ("cpu/simd/run_results.h", "* 0x1p-50;", "* 0;"),
    "any weight divides": (
        "cpu/simd/run_results.h",
        "is_bounded = error_factor",
        "is_bounded = 1 || error_factor",
    ),
    "covariances have no margin": ("cpu/simd/outer_products.h", "* 0x1p-53 *", "* 0 *"),
    "a run's bounds always agree": ("cpu/simd/run_results.h", "if (any == 0) return", "return"),
    "a run rounds down twice": ("cpu/simd/short_groups.h", "Direction::kUp", "Direction::kDown"),
    "tables round down twice": ("cpu/group_tables.cpp", "(highs ? *highs : lows)", "lows"),
    "tables merge exactly": ("cpu/group_tables.cpp", "exact && are_exact_", "are_exact_"),
    "small squares underflow": ("job/centering.h", "size < 0x1p-900", "size < 0"),
    "radii round to nearest": ("job/centering.h", "< unrounded ? 1 : 0", "< unrounded ? 0 : 0"),
    "means lose their low part": ("job/split_mean.h", "value - high - low;", "value - high;"),
    "tiny weights round first": ("job/weights.h", "return exponent_ < 0 &&", "return false &&"),
    "the highest weight cancels": (
        "elementwise/weight_terms.h",
        "row_terms = weight ==",
        "row_terms = weight >",
    ),
    "integer cells round": ("job/voxel_grid.h", ") >= kIntegerLimit &&", ") < 0 &&"),
}
CUDA_MUTATIONS = {
    "accumulate/interval.cuh": {
        "products round to nearest": ("low = __fma_rd(a, b, low);", "low = __fma_ru(a, b, low);"),
        "float32 products lose nothing": ("{__fmaf_rd(a, b, c),", "{__fmaf_ru(a, b, c),"),
        "overflows count as infinities": ("return __fadd_rz(a, b);", "return a + b;"),
    },
    "accumulate/settle.cuh": {
        "means always decide": ("sum.low == sum.high || bits == count", "true || bits == count"),
        "sums always decide": ("sum.low == sum.high || bits == round", "true || bits == round"),
        "float64 sums always decide": (
            "bits == round_sum(sum.leading, sum.errors.low, dtype)",
            "true",
        ),
        "precise means round twice": (" || rounded(mean.bits - 1) != rounded(mean.bits + 1)", ""),
        "float64 means always decide": ("low == high || mean ==", "true || mean =="),
    },
    "accumulate/settle_in_float32.cuh": {
        "float32 bounds always agree": ("(high), low == high}", "(high), low <= high}"),
        "half bounds always agree": (" && both >> 16 == (both & 0xffff)", ""),
        "quotients stay rough": ("fmaf(fmaf(-rough, count_, sum), reciprocal_, rough)", "rough"),
        "tiny means divide in float32": ("kLeastFloatMean = 0x1p-100F", "kLeastFloatMean = 0"),
        "weights have no errors": ("{fabsf(rough), fabsf(rough)}", "{0, 0}"),
    },
    "accumulate/window.cuh": {
        "window drops its rests": ("rests << 1 == 0, 1)", "true, 1)"),
        "slices overflow": ("bundles_left_ = kBundleBudget;", "bundles_left_ = 1 << 30;"),
    },
    "accumulate/integer_window.cuh": {
        "products never stray": ("has_strays |= is_stray(term, base_);", ""),
        "products overflow": ("bundles_left_ = kBundleBudget;", "bundles_left_ = 1 << 30;"),
    },
    "accumulate/bins.cuh": {
        "bins never carry": ("if (count_ < own.carry_budget()) return;", "return;"),
    },
    "accumulate/team.cuh": {"a warp's exact sum never carries": ("Ops::carry(bin(0));", "")},
    "kernels/covariance_teams.cu": {
        "inexact sums give centers": ("is_decided &= !(sum.low < sum.high);", ""),
        "undecided products count as decided": ("undecided |= rounded.decided ? 0U : 1U << k;", ""),
    },
    "kernels/centering.cu": {
        "inexact sums give means": ("return !(sum.low < sum.high);", "return true;"),
        "undecided centroids count as decided": ("return mean.decided;", "return true;"),
    },
    "kernels/clusters.cu": {
        "undecided clusters count as decided": ("Warp, undecided))", "Warp, false))")
    },
    "kernels/strips.cu": {
        "undecided strips count as decided": ("undecided = !rounded.decided;", ""),
        "strips forget their width": ("sum.errors.merge({add_down(ends.x, -ends.y), 0});", ""),
    },
    "kernels/axes.cu": {
        "undecided axes count as decided": ("Warp, undecided != 0))", "Warp, false))")
    },
    "kernels/scatter_extremes.cu": {
        "a NaN has any rank": ("if (value != value) return UINT32_MAX;", "")
    },
    "kernels/merge.cu": {"low limbs count as unused": ("atomicMin(&used", "atomicMax(&used")},
    "kernels/scatter_digits.cu": {
        "fixed point hides lost bits": ("if (low.rest != 0) *table.failed = 1;", ""),
    },
}
MUTATIONS |= {
    name: (f"cuda/{file}", *change)
    for file, changes in CUDA_MUTATIONS.items()
    for name, change in changes.items()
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
