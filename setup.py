"""Builds the operator library against the torch that this interpreter imports."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

SOURCES = Path("csrc")
TORCH_RELEASE = ".".join(torch.__version__.split(".")[:2])
# Used when no GPU is visible and TORCH_CUDA_ARCH_LIST is unset, as in an image build.
ALL_ARCHITECTURES = "7.5 8.0 9.0 10.0 12.0+PTX"

# Fusing a multiplication with an addition would change bits between devices.
CXX_FLAGS = ["-std=c++20", "-O3", "-g0", "-ffp-contract=off", "-fno-trapping-math", "-fopenmp"]
NVCC_FLAGS = ["-std=c++20", "-O3", "--fmad=false", "-Xcompiler=-ffp-contract=off"]
HIDDEN = "-fvisibility=hidden"


def why_no_cuda() -> str | None:
    """A visible GPU plays no part: images are built on machines without one."""
    if os.environ.get("TORCH_REDUCE_CUDA") == "0":
        return "TORCH_REDUCE_CUDA is 0"
    if torch.version.cuda is None:
        return f"torch {torch.__version__} has no CUDA support"
    home = cpp_extension.CUDA_HOME
    nvcc = shutil.which("nvcc", path=str(Path(home) / "bin")) if home else None
    if nvcc is None:
        return "no CUDA toolkit was found (set CUDA_HOME)"
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=True).stdout
    if f"release {torch.version.cuda.split('.')[0]}." not in banner:
        return f"{nvcc} is not of torch's major CUDA version ({torch.version.cuda})"
    return None


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in SOURCES.glob(pattern))


def library(with_cuda: bool) -> Extension:
    sources = files("ops/*.cpp", "autograd/*.cpp", "cpu/*.cpp", "simd/*.cpp")
    if with_cuda:
        sources += files("cuda/*.cpp", "cuda/*.cu")
        if not torch.cuda.is_available():
            os.environ.setdefault("TORCH_CUDA_ARCH_LIST", ALL_ARCHITECTURES)
    make = cpp_extension.CUDAExtension if with_cuda else cpp_extension.CppExtension
    extension: Extension = make(
        "torch_reduce.libtorch_reduce",
        sources,
        depends=files("*/*.h", "*/*.cuh"),
        include_dirs=[str(SOURCES.resolve())],
        define_macros=[("REDUCE_WITH_CUDA", None)] if with_cuda else [],
        extra_compile_args={
            "cxx": [*CXX_FLAGS, HIDDEN],
            "nvcc": [*NVCC_FLAGS, f"-Xcompiler={HIDDEN}"],
        },
        extra_link_args=["-fopenmp", "-s"],
        # Without it the library would link libtorch_python, and C++ programs could not load it.
        py_limited_api=True,
    )
    return extension


class BuildLibrary(cpp_extension.BuildExtension):
    """Also records which torch the library was built for, so that the import can check it."""

    def run(self) -> None:
        print(
            f"torch_reduce: {'CPU only, as ' + NO_CUDA if NO_CUDA else 'with CUDA'}",
            file=sys.stderr,
        )
        # A switch to a build without CUDA leaves no source newer than the old library.
        self.force = True
        super().run()
        record = {
            "torch": torch.__version__,
            "cuda": None if NO_CUDA else torch.version.cuda,
            "architectures": None if NO_CUDA else os.environ.get("TORCH_CUDA_ARCH_LIST", "native"),
            "why_no_cuda": NO_CUDA,
        }
        folder = Path(self.get_ext_fullpath(self.extensions[0].name)).parent
        (folder / "build.json").write_text(json.dumps(record))


NO_CUDA = why_no_cuda()
if NO_CUDA and os.environ.get("TORCH_REDUCE_CUDA") == "1":
    sys.exit(f"torch_reduce: TORCH_REDUCE_CUDA is 1, but {NO_CUDA}")
if tuple(map(int, TORCH_RELEASE.split("."))) < (2, 11):
    sys.exit(f"torch_reduce needs torch 2.11 or newer, but found {torch.__version__}")

OPTIONS: dict[str, Any] = {
    "bdist_wheel": {"py_limited_api": "cp310"},
    # Objects built for one torch must never be linked for another.
    "build": {"build_base": f"build/torch-{torch.__version__}-{'cpu' if NO_CUDA else 'cuda'}"},
}

setup(
    ext_modules=[library(with_cuda=NO_CUDA is None)],
    cmdclass={"build_ext": BuildLibrary.with_options(no_python_abi_suffix=True)},
    install_requires=[f"torch=={TORCH_RELEASE}.*"],
    options=OPTIONS,
)
