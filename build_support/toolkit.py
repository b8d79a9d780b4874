"""Finds a CUDA toolkit that can compile the kernels."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from build_support import ROOT
from build_support.target import Version
from torch_reduce._binding import compiler
from torch_reduce._binding.record import version_numbers

OLDEST_TOOLKIT = (12, 4)  # for __maxnreg__
OLDEST_PACKAGED = (13, 0)  # The Python packages of earlier toolkits have no nvcc.
# `make` fetches nvcc into this folder. Installing it beside torch could change torch's packages.
FETCHED = ROOT / "build" / "nvcc"


class NoKernelsError(Exception):
    """The kernels cannot be built. The message gives the reason, and `remedy` what would help."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(reason)
        self.remedy = remedy


@dataclass(frozen=True)
class Toolkit:
    home: Path
    release: Version
    architectures: list[Version]  # that its nvcc can compile for


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def versions_in(text: str, pattern: str) -> list[Version]:
    return [(int(major), int(minor)) for major, minor in re.findall(pattern, text)]


def nvcc_command(home: Path) -> list[str]:
    host = shutil.which(os.environ.get("CC") or os.environ.get("CXX") or "")
    return [str(home / "bin" / "nvcc"), *(["-ccbin", host] if host else [])]


def runtime_flags(home: Path) -> list[str]:
    """Links a private copy of the CUDA runtime, with which the core loads beside any torch.

    That runtime and torch's share the driver's contexts and streams.
    """
    folders = [f"-L{home / name}" for name in ("lib64", "lib")]
    return [*folders, "-lcudart_static", "-ldl", "-lrt", "-Wl,--exclude-libs,ALL"]


def package_requirement(cuda: Version) -> str:
    """The Python package with the nvcc for a torch of this CUDA version.

    All five extras are named, because nvcc's own package does not pin the versions of the others.
    """
    # The headers of CUDA 13.0 and 13.1 clash with those of glibc 2.42.
    if version_numbers(platform.libc_ver()[1] or "0.0") >= (2, 42):
        cuda = max(cuda, (13, 2))
    return f"cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]=={dotted(cuda)}.*"


def how_to_get(cuda: Version) -> str:
    if cuda >= OLDEST_PACKAGED:
        folder = "~/nvcc"
        command = f"pip install --target {folder} '{package_requirement(cuda)}'"
        home = f"{folder}/nvidia/cu{cuda[0]}"
    else:
        home = "~/nvcc"
        packages = f"cuda-version={dotted(cuda)} cuda-nvcc-impl cuda-nvcc-tools cuda-cudart-dev"
        command = f"conda create --prefix {home} -c conda-forge {packages}"
    return (
        f"To get a toolkit, run this and then build again:\n  {command}\n  export CUDA_HOME={home}"
    )


def likely_homes(major: int) -> list[Path]:
    """The user's toolkit comes first, and then any that is installed as a Python package."""
    if chosen := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        homes = [Path(chosen)]
    else:
        on_path = shutil.which("nvcc")
        homes = [*([Path(on_path).parents[1]] if on_path else []), Path("/usr/local/cuda")]
    homes += [Path(folder, "nvidia", f"cu{major}") for folder in (*sys.path, str(FETCHED))]
    return [home.absolute() for home in dict.fromkeys(homes) if (home / "bin" / "nvcc").exists()]


def try_building(home: Path) -> None:
    """Fails if the toolkit lacks a part, or refuses the host's compiler or C library."""
    with tempfile.TemporaryDirectory() as folder:
        empty = ["-std=c++20", "-include", "cub/version.cuh", "-x", "cu", "-c", os.devnull]
        compiler.run([*nvcc_command(home), *empty, "-o", f"{folder}/trial.o"])
        linker = [*compiler.find_compiler(), "-shared", *runtime_flags(home)]
        compiler.run([*linker, "-o", f"{folder}/trial.so"])


def tried(home: Path, cuda: Version) -> Toolkit:
    nvcc = home / "bin" / "nvcc"
    try:
        try_building(home)
    except (compiler.CompilerError, OSError) as error:
        raise NoKernelsError(f"the toolkit in {home} does not work: {error}") from None
    banner = subprocess.check_output([nvcc, "--version"], text=True)
    (release,) = versions_in(banner, r"release (\d+)\.(\d+)")
    if release < OLDEST_TOOLKIT:
        raise NoKernelsError(f"{nvcc} is CUDA {dotted(release)}, before {dotted(OLDEST_TOOLKIT)}")
    if release[0] != cuda[0]:
        raise NoKernelsError(f"{nvcc} is CUDA {dotted(release)}, but torch needs CUDA {cuda[0]}")
    listed = subprocess.check_output([nvcc, "--list-gpu-arch"], text=True)
    return Toolkit(home, release, sorted(set(versions_in(listed, r"_(\d+)(\d)\b"))))


def find_toolkit(cuda: Version) -> Toolkit:
    """The first usable toolkit for a torch of this CUDA version."""
    reasons = []
    for home in likely_homes(cuda[0]):
        try:
            return tried(home, cuda)
        except NoKernelsError as error:
            reasons.append(str(error))
    raise NoKernelsError("; ".join(reasons) or "no CUDA toolkit was found", how_to_get(cuda))
