"""The C++ compiler, and the commands with which it makes the binding."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

# Fusing a multiplication with an addition would change bits between devices.
FLAGS = ["-std=c++20", "-O3", "-ffp-contract=off", "-fno-trapping-math", "-fwrapv", "-DNDEBUG"]
FLAGS += ["-fPIC", "-fvisibility=hidden"]
# The one source of the binding. It includes all the others, so torch's headers are parsed once.
JOINED_SOURCE = "binding.cpp"
INSTALL_GCC = "Install g++ (on Debian or Ubuntu: apt install g++), or name a compiler in CXX"


class CompilerError(Exception):
    """There is no usable compiler, or a compilation has failed."""


def run(command: list[str], source: str = "") -> None:
    """Runs a compiler, and shows its output only if it fails."""
    result = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        output = (result.stdout + result.stderr).strip()[:4000]
        raise CompilerError(f"{command[0]} failed with exit status {result.returncode}:\n{output}")


def find_compiler() -> list[str]:
    """The command that starts the C++ compiler, which has been tried on a few lines."""
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(command[0]):
        raise CompilerError(f"there is no C++ compiler named {command[0]}. {INSTALL_GCC}")
    trial = "#include <omp.h>\n#include <bit>\nint bits = std::bit_cast<int>(1.0f);\n"
    try:
        run([*command, "-std=c++20", "-fopenmp", "-fsyntax-only", "-xc++", "-"], trial)
    except CompilerError as error:
        raise CompilerError(
            f"the compiler must have C++20 and OpenMP, as g++ 12 has. {INSTALL_GCC}. {error}"
        ) from None
    return command


def compile_flags(root: Path, torch_folder: Path, with_cuda: bool) -> list[str]:
    """The flags for JOINED_SOURCE, whose includes are relative to `root`."""
    headers = torch_folder / "include"
    includes = [f"-I{root}", f"-I{root / 'csrc'}"]
    includes += [f"-isystem{headers}", f"-isystem{headers / 'torch/csrc/api/include'}"]
    return [*FLAGS, "-fopenmp", *includes, *(["-DREDUCE_WITH_CUDA"] if with_cuda else [])]


def link_flags(core: Path, torch_folder: Path, with_cuda: bool) -> list[str]:
    """The flags that follow the binding's object file.

    The binding finds the core in its own folder. It gets torch's libraries and OpenMP from the
    process, which has loaded torch before, so that there is one thread pool. It does not link
    Python, and so a C++ program can load it too.
    """
    libraries = ["-lc10", "-ltorch_cpu", *(["-ltorch_cuda"] if with_cuda else [])]
    torch = [f"-L{torch_folder / 'lib'}", *libraries]
    return ["-shared", "-fopenmp", "-Wl,--no-undefined,-rpath,$ORIGIN", str(core), *torch]
