"""Refuses build flags that change floating-point results.

`csrc/exact/portability.h` stops the host compiler, however a flag reaches it. But that header sees
neither nvcc's flags nor the linker's. Given fast math, the linker adds code that makes the whole
process flush subnormals.
"""

import os
import re
import sys

VARIABLES = [
    *("CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "LDSHARED", "LDCXXSHARED"),
    *("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"),
]
INEXACT = re.compile(
    r"-Ofast(?!-compile)|-ffast-math|-ffp-model=(fast|aggressive)|-mdaz-ftz"
    r"|-f(unsafe-math-optimizations|associative-math|reciprocal-math|finite-math-only|approx-func)"
    r"|-fno-(signed-zeros|honor-nans|honor-infinities)|-fsingle-precision-constant"
    r"|-use_fast_math|-(ftz|fmad)[= ]+true|-prec-(div|sqrt)[= ]+false"
)


def refuse_inexact_flags() -> None:
    for variable in VARIABLES:
        if flag := INEXACT.search(os.environ.get(variable, "")):
            sys.exit(
                f"torch_reduce relies on IEEE 754 arithmetic; take {flag[0]} out of {variable}"
            )
