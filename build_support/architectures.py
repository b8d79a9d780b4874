"""Which GPU architectures to build for, and how to tell nvcc."""

import os
import platform
import re
import sys
from dataclasses import dataclass

from build_support.target import Version
from build_support.toolkit import NoKernelsError, Toolkit, dotted

OLDEST_GPU = (7, 0)  # for __grid_constant__ and independent thread scheduling
# Machine code also runs on the later minor versions of its architecture, so these serve all the
# usual cards, as a build that sees no GPU has to.
USUAL_GPUS = [(7, 5), (8, 0), (8, 7), (9, 0), (10, 0), (11, 0), (12, 0)]
# Jetsons are the exception: they exchange machine code with no other architecture. They all have
# Arm processors. Thor is 10.1 to CUDA 12, and 11.0 to CUDA 13.
JETSONS = [(7, 2), (8, 7), (10, 1), (11, 0)]
# The sources tell apart only these architectures and the older ones. So one run of nvcc's front
# end, which takes most of the time, makes the PTX for all the GPUs from one of these to the next.
PTX_VERSIONS = [(8, 0), (9, 0)]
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


@dataclass(frozen=True)
class Architecture:
    """One entry of TORCH_CUDA_ARCH_LIST."""

    version: Version
    suffix: str = ""  # "a" or "f", for code that may use the features of one GPU or one family
    with_ptx: bool = False  # which the driver can compile for any newer GPU

    @classmethod
    def parse(cls, entry: str) -> "Architecture":
        if not (parts := re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry)):
            sys.exit(f"torch_reduce: TORCH_CUDA_ARCH_LIST holds {entry}, which is no architecture")
        return cls((int(parts[1]), int(parts[2])), parts[3], bool(parts[4]))

    def __str__(self) -> str:
        return dotted(self.version) + self.suffix + "+PTX" * self.with_ptx

    @property
    def machine_code(self) -> str:
        return "sm_{}{}{}".format(*self.version, self.suffix)

    @property
    def ptx(self) -> str:
        shared = [version for version in PTX_VERSIONS if version <= self.version]
        version = shared[-1] if shared and not self.suffix else self.version
        return "compute_{}{}{}".format(*version, self.suffix)


def wanted(gpus: list[Version], offered: list[Version]) -> list[Architecture]:
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    if listed not in ([], ["native"], ["all"]):
        entries = " ".join(NAMED.get(entry, entry) for entry in listed).split()
        return [Architecture.parse(entry) for entry in entries]
    if listed == ["all"] or not gpus:
        is_arm = platform.machine() == "aarch64"
        gpus = [gpu for gpu in USUAL_GPUS if gpu in offered and (is_arm or gpu not in JETSONS)]
    return [Architecture(gpu, with_ptx=gpu == max(gpus)) for gpu in sorted(set(gpus))]


def nearest(architecture: Architecture, offered: list[Version]) -> Architecture | None:
    """The architecture itself if the toolkit offers it, or else the newest older one, with PTX."""
    if architecture.version in offered:
        return architecture
    older = [gpu for gpu in offered if gpu < architecture.version and gpu not in JETSONS]
    return Architecture(older[-1], with_ptx=True) if older else None


def choose_architectures(gpus: list[Version], toolkit: Toolkit) -> list[Architecture]:
    offered = [gpu for gpu in toolkit.architectures if gpu >= OLDEST_GPU]
    served = {entry: nearest(entry, offered) for entry in wanted(gpus, offered)}
    dropped = " ".join(dotted(entry.version) for entry, built in served.items() if built is None)
    reason = (
        f"GPU architecture {dropped} is too old; "
        f"with CUDA {dotted(toolkit.release)}, {dotted(offered[0])} is the oldest"
    )
    if not any(served.values()):
        raise NoKernelsError(reason)
    if dropped:
        print(f"torch_reduce: {reason}", file=sys.stderr)
    return list(dict.fromkeys(filter(None, served.values())))


def gencode_flags(architectures: list[Architecture]) -> list[str]:
    codes: dict[str, set[str]] = {}
    for entry in architectures:
        codes.setdefault(entry.ptx, set()).update(
            [entry.machine_code], [entry.ptx] * entry.with_ptx
        )
    return [f"-gencode=arch={ptx},code=[{','.join(sorted(codes[ptx]))}]" for ptx in codes]
