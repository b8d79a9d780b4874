"""Runs clang-tidy on the given C++ sources, and through them on the headers they include.

clang cannot parse this CUDA toolkit's headers, so nvcc's own warnings check the .cu files.
"""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from torch.utils.cpp_extension import CUDA_HOME, include_paths


def is_clean(sources: list[str]) -> bool:
    """Whether clang-tidy passes `sources`, which it reads as one translation unit."""
    *others, source = sources
    system = [*include_paths(), f"{CUDA_HOME}/include"]
    flags = ["-std=c++20", "-Wall", "-Icsrc", *(f"-isystem{path}" for path in system)]
    flags += ["-DREDUCE_WITH_CUDA", *(f"-include{other}" for other in others)]
    result = subprocess.run(
        ["clang-tidy", "--quiet", source, "--", *flags], capture_output=True, text=True
    )
    print(f"clang-tidy {' '.join(sources)}\n{result.stdout}", end="", flush=True)
    return result.returncode == 0


if __name__ == "__main__":
    sources = [name for name in sys.argv[1:] if name.endswith(".cpp")]
    # The sources that include torch's headers are joined, as in the build, since parsing those
    # headers takes most of their time.
    joined = [name for name in sources if re.search("/ops/|/autograd/|/hooks", name)]
    units = [joined] * bool(joined) + [[name] for name in sources if name not in joined]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        sys.exit(0 if all(list(pool.map(is_clean, units))) else 1)
