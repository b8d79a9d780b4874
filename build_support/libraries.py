"""Runs the steps of a build, and puts its libraries, sources and record into the package."""

import hashlib
import math
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from build_support import ROOT
from build_support.choice import Choice
from build_support.steps import (
    FOLDER,
    Step,
    binding_sources,
    binding_steps,
    core_steps,
    jobs,
    sources,
)
from build_support.toolkit import dotted
from torch_reduce._binding.compiler import JOINED_SOURCE, find_compiler
from torch_reduce._binding.record import BINDING, CORE, RECORD, SOURCES, Record

# Seconds on one core of an AMD EPYC.
CPU_SECONDS, BINDING_SECONDS, PTX_SECONDS, MACHINE_CODE_SECONDS = 85, 45, 110, 60


def announcement(choice: Choice) -> str:
    """What the build will make, and about how long that takes from scratch."""
    torch, architectures = choice.target.torch, choice.architectures
    kernels = PTX_SECONDS * len({entry.ptx for entry in architectures})
    kernels += MACHINE_CODE_SECONDS * len(architectures)
    # However many cores there are, one architecture's kernels can use only two.
    longest = (PTX_SECONDS + MACHINE_CODE_SECONDS) / 2 if architectures else BINDING_SECONDS
    seconds = max((CPU_SECONDS + BINDING_SECONDS * bool(torch) + kernels) / jobs(), longest)
    lines = [
        f"torch_reduce: building; from scratch, that takes about {math.ceil(seconds / 60)} min"
    ]
    if toolkit := choice.toolkit:
        listed = " ".join(map(str, architectures))
        lines.append(f"the CPU code, and kernels for {listed} with the nvcc in {toolkit.home}")
    else:
        lines.append(f"the CPU code alone, as {choice.why_no_kernels}")
    if torch:
        lines.append(f"the binding for torch {torch.version} in {choice.target.torch_folder}")
    else:
        lines.append("no binding, as no torch was found; the first import will compile one")
    return "\n  ".join(lines)


def write_if_changed(path: Path, text: str) -> None:
    """An unchanged file keeps its time, so that nothing is compiled again because of it."""
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def including(files: list[Path]) -> str:
    return "".join(f'#include "{path}"\n' for path in files)


def run_steps(steps: list[Step]) -> None:
    lines = ["rule run", "  command = $line"]
    for step in steps:
        lines.append(f"build {step.output}: run {' '.join(step.inputs)}")
        lines.append(f"  line = {shlex.join(step.command).replace('$', '$$')}")
        lines.append(f"  description = {step.description}")
        if step.joined:
            lines.append(f"  depfile = {step.output}.d")
            write_if_changed(FOLDER / step.inputs[0], including(step.joined))
    write_if_changed(FOLDER / "build.ninja", "\n".join([*lines, ""]))
    if not shutil.which("ninja"):
        sys.exit(f"torch_reduce needs ninja to build. Run: {sys.executable} -m pip install ninja")
    if subprocess.run(["ninja", f"-j{jobs()}"], cwd=FOLDER).returncode != 0:
        sys.exit("torch_reduce: the build failed, for the reason above")


def copy_sources(folder: Path, with_test_hooks: bool) -> None:
    """Copies all that an import needs to compile a binding for another torch.

    A build in the checkout copies them too, since later edits would no longer match its core.
    """
    joined = binding_sources(with_test_hooks)
    shutil.rmtree(folder, ignore_errors=True)
    for path in joined + sources("csrc/**/*.h"):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / path, folder / path)
    (folder / JOINED_SOURCE).write_text(including(joined))


def digest_of(package: Path) -> str:
    digest = hashlib.sha256((package / CORE).read_bytes())
    for path in sorted((package / SOURCES).rglob("*.*")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def build(choice: Choice, package: Path, with_test_hooks: bool) -> None:
    """`with_test_hooks` adds the tests' operators, which check none of their arguments."""
    cxx = find_compiler()
    core = core_steps(choice, cxx)
    binding = binding_steps(choice, cxx, core[-1].output, with_test_hooks)
    run_steps(core + binding)

    package.mkdir(parents=True, exist_ok=True)
    # A running process may have the old libraries mapped, so they must not be overwritten in place.
    for name in (RECORD, CORE, BINDING):
        (package / name).unlink(missing_ok=True)
    for step in core[-1:] + binding[-1:]:
        shutil.copy(FOLDER / step.output, package)
    copy_sources(package / SOURCES, with_test_hooks)
    Record(
        digest=digest_of(package),
        torch=choice.target.torch,
        cuda=dotted(choice.toolkit.release) if choice.toolkit else None,
        architectures=" ".join(map(str, choice.architectures)) or None,
        why_no_kernels=choice.why_no_kernels,
    ).write(package)
