"""Whether to build CUDA code, and for which architectures."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from torch.utils import cpp_extension

Version = tuple[int, int]

OLDEST_TOOLKIT = (12, 4)  # for __maxnreg__
OLDEST_GPU = (7, 0)  # for __grid_constant__ and independent thread scheduling
# The architectures for a build that sees no GPU, as in a container image. Jetson's 8.7 and 11.0 are
# included because they run no other architecture's machine code.
USUAL_GPUS = [(7, 5), (8, 0), (8, 7), (9, 0), (10, 0), (11, 0), (12, 0)]
# The names that TORCH_CUDA_ARCH_LIST also takes, with the meaning that torch gives them.
NAMED = {
    "Kepler": "3.5+PTX",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0 5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
}


class NoCudaError(Exception):
    """CUDA code cannot be built. The message gives the reason."""


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def versions_in(text: str, pattern: str) -> list[Version]:
    return [(int(major), int(minor)) for major, minor in re.findall(pattern, text)]


def toolkit_architectures() -> list[Version]:
    """The architectures that both the toolkit and our code support, oldest first."""
    if torch.version.cuda is None:
        raise NoCudaError(f"torch {torch.__version__} has no CUDA support")
    home = cpp_extension.CUDA_HOME
    nvcc = shutil.which("nvcc", path=str(Path(home) / "bin")) if home else None
    if nvcc is None:
        raise NoCudaError("no CUDA toolkit was found (set CUDA_HOME)")
    banner = subprocess.check_output([nvcc, "--version"], text=True)
    (release,) = versions_in(banner, r"release (\d+)\.(\d+)")
    if release < OLDEST_TOOLKIT:
        raise NoCudaError(f"{nvcc} is CUDA {dotted(release)}, before {dotted(OLDEST_TOOLKIT)}")
    if str(release[0]) != torch.version.cuda.split(".")[0]:
        raise NoCudaError(f"{nvcc} is not of torch's major CUDA version ({torch.version.cuda})")
    listed = subprocess.check_output([nvcc, "--list-gpu-arch"], text=True)
    return sorted({gpu for gpu in versions_in(listed, r"_(\d+)(\d)\b") if gpu >= OLDEST_GPU})


def wanted_architectures(offered: list[Version]) -> list[str]:
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    if listed and listed != ["native"]:
        return " ".join(NAMED.get(entry, entry) for entry in listed).split()
    visible = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    gpus = sorted({torch.cuda.get_device_capability(number) for number in visible})
    *older, newest = map(dotted, gpus or [gpu for gpu in USUAL_GPUS if gpu in offered])
    return [*older, f"{newest}+PTX"]


def nearest(entry: str, offered: list[Version]) -> str | None:
    """What to build for an entry of TORCH_CUDA_ARCH_LIST.

    That is the entry itself if the toolkit offers it, or else the PTX of the newest older
    architecture, which the driver compiles. Gives None if there is no older architecture.
    """
    gpus = versions_in(entry, r"^(\d+)\.(\d)")
    # An entry that names no architecture is passed on, and torch refuses it.
    if not gpus or gpus[0] in offered:
        return entry
    older = [gpu for gpu in offered if gpu < gpus[0]]
    return f"{dotted(older[-1])}+PTX" if older else None


def architectures() -> str:
    """The TORCH_CUDA_ARCH_LIST to build with. Raises NoCudaError if there is none."""
    if os.environ.get("TORCH_REDUCE_CUDA") == "0":
        raise NoCudaError("TORCH_REDUCE_CUDA is 0")
    offered = toolkit_architectures()
    served = {entry: nearest(entry, offered) for entry in wanted_architectures(offered)}
    dropped = " ".join(
        entry.removesuffix("+PTX") for entry, choice in served.items() if choice is None
    )
    oldest = dotted(offered[0])
    reason = f"GPU architecture {dropped} is too old; with this toolkit, {oldest} is the oldest"
    if not any(served.values()):
        raise NoCudaError(reason)
    if dropped:
        print(f"torch_reduce: {reason}", file=sys.stderr)
    return " ".join(dict.fromkeys(filter(None, served.values())))
