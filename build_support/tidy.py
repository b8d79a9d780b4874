"""Runs clang-tidy on the given C++ sources, and through them on the headers they include.

clang cannot parse this CUDA toolkit's headers, so nvcc's own warnings check the .cu files.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from torch.utils.cpp_extension import CUDA_HOME, include_paths


def is_clean(source: str) -> bool:
    system = [*include_paths(), f"{CUDA_HOME}/include"]
    flags = ["-std=c++20", "-Wall", "-Icsrc", *(f"-isystem{path}" for path in system)]
    result = subprocess.run(
        ["clang-tidy", "--quiet", source, "--", *flags], capture_output=True, text=True
    )
    print(f"clang-tidy {source}\n{result.stdout}", end="", flush=True)
    return result.returncode == 0


if __name__ == "__main__":
    sources = [name for name in sys.argv[1:] if name.endswith(".cpp")]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        sys.exit(0 if all(list(pool.map(is_clean, sources))) else 1)
