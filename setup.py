"""Builds the operator library against the torch that this interpreter imports."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import torch
from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from torch.utils import cpp_extension

sys.path.insert(0, str(Path(__file__).parent / "build_support"))
import cuda_choice
from float_flags import refuse_inexact_flags

SOURCES = Path("csrc")
TORCH_RELEASE = ".".join(torch.__version__.split(".")[:2])

# Fusing a multiplication with an addition would change bits between devices.
CXX_FLAGS = ["-std=c++20", "-O3", "-g0", "-ffp-contract=off", "-fno-trapping-math", "-fopenmp"]
NVCC_FLAGS = ["-std=c++20", "-O3", "--fmad=false", "-Xcompiler=-ffp-contract=off"]
HIDDEN = "-fvisibility=hidden"


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in SOURCES.glob(pattern))


def library(with_cuda: bool) -> Extension:
    sources = files("ops/*.cpp", "autograd/*.cpp", "cpu/*.cpp", "simd/*.cpp")
    if with_cuda:
        sources += files("cuda/*.cpp", "cuda/*.cu")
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
        refuse_inexact_flags()
        kernels = f"CPU only, as {NO_CUDA}" if NO_CUDA else f"with CUDA for {ARCHITECTURES}"
        print(f"torch_reduce: {kernels}", file=sys.stderr)
        # A switch to a build without CUDA leaves no source newer than the old library.
        self.force = True
        super().run()
        record = {
            "torch": torch.__version__,
            "cuda": None if NO_CUDA else torch.version.cuda,
            "architectures": ARCHITECTURES,
            "why_no_cuda": NO_CUDA,
        }
        folder = Path(self.get_ext_fullpath(self.extensions[0].name)).parent
        (folder / "build.json").write_text(json.dumps(record))


class WheelForAnyPython(bdist_wheel):
    """The library links no Python, so one wheel serves all of them, free-threaded ones too."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


if tuple(map(int, TORCH_RELEASE.split("."))) < (2, 8):
    sys.exit(f"torch_reduce needs torch 2.8 or newer, but found {torch.__version__}")
ARCHITECTURES = NO_CUDA = None
try:
    ARCHITECTURES = os.environ["TORCH_CUDA_ARCH_LIST"] = cuda_choice.architectures()
except cuda_choice.NoCudaError as error:
    NO_CUDA = str(error)
    if os.environ.get("TORCH_REDUCE_CUDA") == "1":
        sys.exit(f"torch_reduce: TORCH_REDUCE_CUDA is 1, but {NO_CUDA}")

OPTIONS: dict[str, Any] = {
    # Objects built for one torch must never be linked for another.
    "build": {"build_base": f"build/torch-{torch.__version__}-{'cpu' if NO_CUDA else 'cuda'}"},
}

setup(
    ext_modules=[library(with_cuda=NO_CUDA is None)],
    cmdclass={
        "build_ext": BuildLibrary.with_options(no_python_abi_suffix=True),
        "bdist_wheel": WheelForAnyPython,
    },
    install_requires=[f"torch=={TORCH_RELEASE}.*"],
    options=OPTIONS,
)
