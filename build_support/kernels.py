"""Compiles the CUDA kernels, which do not depend on torch.

torch's own builder gives all sources the same flags, and the segmented folder needs further ones.
"""

import os
import re
import shlex
import subprocess
from pathlib import Path

from torch.utils import cpp_extension

# Fusing a multiplication with an addition would change bits between devices.
FLAGS = ["-std=c++20", "-O3", "--fmad=false", "--expt-relaxed-constexpr"]
HOST_FLAGS = ["-Xcompiler=-ffp-contract=off,-fPIC,-fvisibility=hidden"]
# These kernels all call the exact pass. csrc/cuda/segmented/exact_pass.cuh explains the limit.
LINKED_FOLDER = "segmented"
LINKED_FLAGS = ["--relocatable-device-code=true", "--maxrregcount=40"]


def write_if_changed(path: Path, text: str) -> Path:
    """An unchanged file keeps its time, so that nothing is compiled again because of it."""
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return path


def joined(path: Path, sources: list[Path]) -> Path:
    """Writes one source that includes all `sources`, whose headers are then parsed only once."""
    return write_if_changed(path, "".join(f'#include "{name.resolve()}"\n' for name in sources))


def gencode_flags(architectures: str) -> list[str]:
    """nvcc's flags for a TORCH_CUDA_ARCH_LIST whose names have been replaced by numbers."""
    flags = []
    for entry in architectures.split():
        if not (parts := re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)):
            raise ValueError(f"TORCH_CUDA_ARCH_LIST holds {entry}, which is no GPU architecture")
        number = parts[1] + parts[2]
        codes = [f"sm_{number}", *([f"compute_{number}"] if parts[3] else [])]
        flags += [f"-gencode=arch=compute_{number},code={code}" for code in codes]
    return flags


def compile_kernels(sources: Path, build: Path, architectures: str, debug: bool) -> list[str]:
    """Compiles the kernels of `sources`/cuda as two sources, and returns the object files.

    The two take about as long. Each further source would take ten seconds to parse its headers.
    """
    kernels = sorted(sources.glob("cuda/*/*.cu"))
    linked = [path for path in kernels if path.parent.name == LINKED_FOLDER]
    joined(build / "segmented.cu", linked)
    joined(build / "other.cu", [path for path in kernels if path not in linked])
    nvcc = [f"{cpp_extension.CUDA_HOME}/bin/nvcc", *gencode_flags(architectures), *HOST_FLAGS]
    nvcc += ["-ccbin", os.environ["CC"]] if "CC" in os.environ else []
    flags = [*FLAGS, f"-I{sources.resolve()}", *(["-g", "-lineinfo"] if debug else [])]
    lines = [
        "rule compile",
        f"  command = {shlex.join(nvcc + flags)} $further -MD -MF $out.d -c $in -o $out",
        "  description = the $name kernels",
        "  depfile = $out.d",
        "  deps = gcc",
        "rule link",
        f"  command = {shlex.join(nvcc)} --device-link --cudadevrt=none $in -o $out",
        "  description = the device link",
        "build segmented.o: compile segmented.cu",
        "  name = segmented",
        f"  further = {shlex.join(LINKED_FLAGS)}",
        "build other.o: compile other.cu",
        "  name = other",
        "build linked.o: link segmented.o",
    ]
    write_if_changed(build / "build.ninja", "\n".join([*lines, ""]))
    jobs = ["-j", os.environ["MAX_JOBS"]] if "MAX_JOBS" in os.environ else []
    subprocess.run(["ninja", *jobs], cwd=build, check=True)
    return [str(build / f"{name}.o") for name in ("segmented", "other", "linked")]
