"""What a build made. The build stores this record beside its libraries, as build.json."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from types import ModuleType

OLDEST_TORCH = (2, 8)
CORE = "libtorch_reduce_core.so"
BINDING = "libtorch_reduce.so"
SOURCES = "binding_sources"
RECORD = "build.json"


def version_numbers(version: str) -> tuple[int, int]:
    major, minor = version.split(".")[:2]
    return int(major), int(minor)


@dataclass(frozen=True)
class TorchBuild:
    """One build of torch. Its C++ interface may differ from that of any other build."""

    version: str
    commit: str
    cuda: str | None
    rocm: str | None

    @classmethod
    def of(cls, torch: ModuleType) -> TorchBuild:
        about = torch.version
        return cls(str(torch.__version__), about.git_version, about.cuda, about.hip)

    def why_too_old(self) -> str | None:
        if version_numbers(self.version) >= OLDEST_TORCH:
            return None
        return "torch_reduce needs torch {}.{} or newer, but found {}".format(
            *OLDEST_TORCH, self.version
        )

    def why_no_cuda(self) -> str | None:
        if self.rocm:
            return f"torch {self.version} is for ROCm, and the kernels run only on NVIDIA's GPUs"
        return None if self.cuda else f"torch {self.version} has no CUDA support"


@dataclass(frozen=True)
class Record:
    digest: str  # of the core and of the binding's sources
    torch: TorchBuild | None  # that the binding beside the core is for, if there is a binding
    cuda: str | None  # the toolkit's version, if the core has kernels
    architectures: str | None
    why_no_kernels: str | None

    @classmethod
    def read(cls, folder: Path) -> Record:
        fields = json.loads((folder / RECORD).read_text())
        return cls(**fields | {"torch": fields["torch"] and TorchBuild(**fields["torch"])})

    def write(self, folder: Path) -> None:
        (folder / RECORD).write_text(json.dumps(asdict(self), indent=2))

    def why_no_cuda(self, torch: TorchBuild) -> str | None:
        """Why the operators cannot take the CUDA tensors of this torch, or None if they can."""
        if not self.cuda:
            return self.why_no_kernels
        if not torch.cuda:
            return torch.why_no_cuda()
        if version_numbers(self.cuda)[0] != version_numbers(torch.cuda)[0]:
            return (
                f"the kernels were built with CUDA {self.cuda}, "
                f"but torch {torch.version} has CUDA {torch.cuda}"
            )
        return None
