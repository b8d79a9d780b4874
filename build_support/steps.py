"""The compiler's commands, as steps for ninja.

The project's paths are relative to the build folder, so that a compiler cache serves any checkout.
Each file's name says what the file was made for, so one folder serves every torch and every list of
architectures, and a switch between them compiles only what differs.
"""

import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from build_support import ROOT
from build_support.architectures import gencode_flags
from build_support.choice import Choice
from build_support.toolkit import Toolkit, nvcc_command, runtime_flags
from torch_reduce._binding import compiler
from torch_reduce._binding.record import BINDING, CORE

# A debug build adds symbols and line numbers, for debuggers, profilers and sanitizers. The code
# stays optimised.
DEBUG = os.environ.get("TORCH_REDUCE_DEBUG") == "1"
FOLDER = ROOT / "build" / ("debug" if DEBUG else "release")
TO_ROOT = Path("../..")

# Fusing a multiplication with an addition would change bits between devices.
NVCC_FLAGS = ["-std=c++20", "-O3", "--fmad=false", "--expt-relaxed-constexpr"]
NVCC_HOST_FLAGS = "-Xcompiler=-ffp-contract=off,-fPIC,-fvisibility=hidden"
# These kernels all call the exact pass. csrc/cuda/segmented/exact_pass.cuh explains the limit.
SEGMENTED_FLAGS = ["--relocatable-device-code=true", "--maxrregcount=40"]


@dataclass(frozen=True)
class Step:
    description: str
    output: str
    inputs: list[str]
    command: list[str]
    # For a step that compiles, the files that its source includes. The build writes that source.
    joined: list[Path] = field(default_factory=list)


def jobs() -> int:
    return int(os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0)))


def sources(*patterns: str) -> list[Path]:
    return sorted(path.relative_to(ROOT) for pattern in patterns for path in ROOT.glob(pattern))


def users_flags(*variables: str) -> list[str]:
    return [flag for name in variables for flag in shlex.split(os.environ.get(name, ""))]


def compiling(description: str, source: str, joined: list[Path], command: list[str]) -> Step:
    """Compiles several files as one source, so that their headers are parsed only once."""
    output = f"{source}.o"
    files = ["-MD", "-MF", f"{output}.d", "-c", source, "-o", output]
    return Step(description, output, [source], [*command, *files], joined)


def linking(description: str, output: str, objects: list[str], command: list[str]) -> Step:
    strip = [] if DEBUG else ["-s"]
    return Step(description, output, objects, [*command, *strip, "-o", output])


def cxx_flags() -> list[str]:
    return ["-Wall", *(["-g"] if DEBUG else []), *users_flags("CPPFLAGS", "CXXFLAGS")]


def includes() -> list[str]:
    return [f"-I{TO_ROOT}", f"-I{TO_ROOT / 'csrc'}"]


def cpu_steps(cxx: list[str]) -> list[Step]:
    # Without aligned loops, an unrelated change can slow a short loop by a fifth.
    command = [*cxx, *compiler.FLAGS, "-falign-loops=32", *includes(), *cxx_flags()]
    # The plan needs no GPU, and its tests run on any build.
    plan = sources("csrc/cuda/plan.cpp", "csrc/cuda/thread_layout.cpp")
    return [
        compiling("the CPU backend", "cpu/backend.cpp", sources("csrc/cpu/*.cpp"), command),
        *(
            compiling(f"the {path.stem} loops", f"cpu/{path.name}", [path], command)
            for path in sources("csrc/cpu/simd/*.cpp")
        ),
        compiling("the plan", "cpu/plan.cpp", plan, command),
    ]


def cuda_steps(choice: Choice, toolkit: Toolkit, folder: str) -> list[Step]:
    # The best compression needs the driver of CUDA 12.4, which a user of CUDA 12 may lack.
    compress = "--compress-mode=size" if toolkit.release >= (13, 0) else "-Xfatbin=-compress-all"
    nvcc = [*nvcc_command(toolkit.home), *gencode_flags(choice.architectures), NVCC_HOST_FLAGS]
    nvcc += [compress, f"--threads={max(min(jobs() // 2, len(choice.architectures)), 1)}"]
    command = [*nvcc, *NVCC_FLAGS, *includes(), *(["-g", "-lineinfo"] if DEBUG else [])]
    # The two sources take about as long. A third would take ten seconds to parse its headers.
    kernels = sources("csrc/cuda/segmented/*.cu")
    segmented = compiling(
        "the segmented kernels", f"{folder}/segmented.cu", kernels, command + SEGMENTED_FLAGS
    )
    others = [path for path in sources("csrc/cuda/*/*.cu") if path not in kernels]
    linked = f"{folder}/linked.o"
    device_link = [*nvcc, "--device-link", "--cudadevrt=none", segmented.output, "-o", linked]
    backend = sources("csrc/cuda/backend.cpp")
    return [
        segmented,
        compiling("the other kernels", f"{folder}/other.cu", others, command),
        compiling("the CUDA backend", f"{folder}/backend.cpp", backend, command),
        Step("the device link", linked, [segmented.output], device_link),
    ]


def core_steps(choice: Choice, cxx: list[str]) -> list[Step]:
    """The last step makes the core."""
    steps, folder, libraries = cpu_steps(cxx), "cpu", []
    if toolkit := choice.toolkit:
        folder = "-".join(map(str, ["cuda", *toolkit.release, *choice.architectures]))
        steps = cuda_steps(choice, toolkit, folder) + steps
        libraries = runtime_flags(toolkit.home)
    objects = [step.output for step in steps]
    command = [*cxx, "-shared", "-pthread", f"-Wl,--no-undefined,-soname,{CORE}", *objects]
    command += [*libraries, *users_flags("LDFLAGS")]
    return [*steps, linking("the core", f"{folder}/{CORE}", objects, command)]


def binding_sources(with_test_hooks: bool) -> list[Path]:
    hooks = ["tests/native/hooks.cpp"] if with_test_hooks else []
    return sources("csrc/ops/*.cpp") + sources("csrc/autograd/*.cpp") + sources(*hooks)


def binding_steps(choice: Choice, cxx: list[str], core: str, with_test_hooks: bool) -> list[Step]:
    """The last step makes the binding. With no torch there are no steps."""
    torch, torch_folder = choice.target.torch, choice.target.torch_folder
    if not (torch and torch_folder):
        return []
    with_cuda = choice.toolkit is not None
    folder = f"torch-{torch.version}" + "-cuda" * with_cuda + "-hooks" * with_test_hooks
    compiled = compiling(
        "the operators",
        f"{folder}/{compiler.JOINED_SOURCE}",
        binding_sources(with_test_hooks),
        [*cxx, *compiler.compile_flags(TO_ROOT, torch_folder, with_cuda), *cxx_flags()],
    )
    command = [*cxx, compiled.output, *compiler.link_flags(Path(core), torch_folder, with_cuda)]
    command += users_flags("LDFLAGS")
    return [
        compiled,
        linking("the binding", f"{folder}/{BINDING}", [compiled.output, core], command),
    ]
