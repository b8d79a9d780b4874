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
from kernels import compile_kernels, joined

SOURCES = Path("csrc")
TORCH_RELEASE = ".".join(torch.__version__.split(".")[:2])

# Fusing a multiplication with an addition would change bits between devices.
CXX_FLAGS = ["-std=c++20", "-O3", "-ffp-contract=off", "-fno-trapping-math", "-fopenmp"]
HIDDEN = "-fvisibility=hidden"
# conda's Python passes on -flto, with which the linker compiles everything again, on one core.
NO_LTO = "-fno-lto"
# A debug build adds symbols and line numbers, for debuggers, profilers and sanitizers. The code
# stays optimised.
DEBUG = os.environ.get("TORCH_REDUCE_DEBUG") == "1"


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in SOURCES.glob(pattern))


def library(with_cuda: bool) -> Extension:
    sources = files("ops/*.cpp", "autograd/*.cpp", "cpu/**/*.cpp", "cuda/*.cpp")
    if not with_cuda:
        # The plan needs no GPU, and its tests run on any build.
        sources = [
            name for name in sources if not name.endswith(("/cuda_device.cpp", "cuda/backend.cpp"))
        ]
    make = cpp_extension.CUDAExtension if with_cuda else cpp_extension.CppExtension
    extension: Extension = make(
        "torch_reduce.libtorch_reduce",
        sources,
        depends=files("**/*.h", "**/*.cuh"),
        include_dirs=[str(SOURCES.resolve())],
        define_macros=[("REDUCE_WITH_CUDA", None)] if with_cuda else [],
        extra_compile_args={"cxx": [*CXX_FLAGS, HIDDEN, NO_LTO, "-g" if DEBUG else "-g0"]},
        extra_link_args=["-fopenmp", *([] if DEBUG else ["-s"])],
        # Without this option the library would link libtorch_python, and C++ programs could not
        # load it.
        py_limited_api=True,
    )
    return extension


class BuildLibrary(cpp_extension.BuildExtension):
    """Builds the library, and records for which torch, so that the import can check the version."""

    def sources_to_compile(self) -> list[str]:
        """The sources, with those that share large headers joined, so that each is parsed once."""
        sources = [Path(name) for name in self.extensions[0].sources]
        operators = [path for path in sources if path.parent.name in ("ops", "autograd")]
        # Only a build in the checkout gets the tests' operators, which check nothing.
        operators += Path().glob("tests/native/hooks.cpp") if self.inplace else []
        cpu = [path for path in sources if path.parent.name == "cpu"]
        folder = Path(self.build_temp, "csrc")
        units = [joined(folder / "operators.cpp", operators), joined(folder / "cpu.cpp", cpu)]
        return [str(path) for path in units + sources if path not in operators + cpu]

    def run(self) -> None:
        refuse_inexact_flags()
        kernels = f"CPU only, as {NO_CUDA}" if NO_CUDA else f"with CUDA for {ARCHITECTURES}"
        print(f"torch_reduce: {kernels}", file=sys.stderr)
        self.extensions[0].sources = self.sources_to_compile()
        if ARCHITECTURES:
            folder = Path(self.build_temp, "kernels")
            self.extensions[0].extra_objects = compile_kernels(
                SOURCES, folder, ARCHITECTURES, DEBUG
            )
        # Always rebuild the library: after a switch to a build without CUDA, no source is newer
        # than the old library.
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
    """The library links no Python, so one wheel serves every version, even free-threaded."""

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
    "build": {
        "build_base": f"build/torch-{torch.__version__}-{'cpu' if NO_CUDA else 'cuda'}"
        + "-debug" * DEBUG
    },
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
