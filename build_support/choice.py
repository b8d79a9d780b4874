"""Decides what a build makes, and stops a build that could not serve its user."""

import os
import sys
from dataclasses import dataclass

from build_support.architectures import Architecture, choose_architectures
from build_support.target import Target, Version
from build_support.toolkit import (
    OLDEST_PACKAGED,
    NoKernelsError,
    Toolkit,
    find_toolkit,
    package_requirement,
)
from torch_reduce._binding.record import version_numbers

# With no torch yet, the installer will bring PyPI's, which is for CUDA 13.
DEFAULT_CUDA = (13, 0)


@dataclass(frozen=True)
class Choice:
    target: Target
    toolkit: Toolkit | None  # None if the build is for the CPU alone
    architectures: list[Architecture]
    why_no_kernels: str | None


def why_unwanted(target: Target) -> str | None:
    """Why the build should not look for a toolkit at all, if there is a reason."""
    asked = os.environ.get("TORCH_REDUCE_CUDA")
    if asked == "0":
        return "TORCH_REDUCE_CUDA was 0"
    if target.torch and not target.torch.cuda:
        return target.torch.why_no_cuda()
    if target.for_this_machine and not target.gpus and asked != "1":
        return "no GPU was visible to `make`, and TORCH_REDUCE_CUDA was not 1"
    return None


def cuda_of(target: Target) -> Version:
    return (
        version_numbers(target.torch.cuda) if target.torch and target.torch.cuda else DEFAULT_CUDA
    )


def nvcc_requirements(target: Target) -> list[str]:
    """The Python packages to fetch so that there is a usable toolkit."""
    if why_unwanted(target) or cuda_of(target) < OLDEST_PACKAGED:
        return []
    try:
        find_toolkit(cuda_of(target))
    except NoKernelsError:
        return [package_requirement(cuda_of(target))]
    return []


def without_kernels(target: Target, error: NoKernelsError) -> Choice:
    """A build for the CPU alone, unless its user would expect the GPU to work."""
    asked = os.environ.get("TORCH_REDUCE_CUDA")
    has_gpu = target.gpus or (target.torch and target.torch.rocm)
    if asked == "1" or (has_gpu and asked != "0"):
        lines = [f"torch_reduce cannot build its GPU kernels, as {error}.", error.remedy]
        lines.append("To build for the CPU alone, set TORCH_REDUCE_CUDA=0.")
        sys.exit("\n".join(filter(None, lines)))
    return Choice(target, None, [], str(error))


def choose(target: Target) -> Choice:
    if target.torch and (reason := target.torch.why_too_old()):
        sys.exit(f"{reason} in {target.torch_folder}")
    if reason := why_unwanted(target):
        return without_kernels(target, NoKernelsError(reason))
    try:
        toolkit = find_toolkit(cuda_of(target))
        return Choice(target, toolkit, choose_architectures(target.gpus, toolkit), None)
    except NoKernelsError as error:
        return without_kernels(target, error)
