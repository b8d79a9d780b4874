"""What the build decides from the toolkit, the GPUs and the flags. The toolkit is a stand-in."""

import os
import shutil

import pytest
import random_cases
import torch
from processes import ROOT, python, run
from torch.utils import cpp_extension

from build_support import cuda_choice, float_flags

CUDA_12 = [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90]
TOOLKITS = {
    "11.8": CUDA_12,
    "12.1": CUDA_12,
    "12.6": CUDA_12,
    "12.8": [*CUDA_12, 100, 101, 120],
    "13.0": [75, 80, 86, 87, 88, 89, 90, 100, 110, 103, 120, 121],
}


@pytest.fixture
def choose(tmp_path, monkeypatch):
    def architectures(release, gpus=(), arch_list="", torch_cuda=None):
        nvcc = tmp_path / "bin" / "nvcc"
        nvcc.parent.mkdir()
        known = "\n".join(f"compute_{number}" for number in TOOLKITS[release])
        banner = f"Cuda compilation tools, release {release}, V{release}.1"
        nvcc.write_text(f'#!/bin/sh\n[ $1 = --version ] && echo "{banner}" || echo "{known}"\n')
        nvcc.chmod(0o755)
        monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(tmp_path))
        monkeypatch.setattr(torch.version, "cuda", torch_cuda or release)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpus))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_device_capability", gpus.__getitem__)
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", arch_list)
        monkeypatch.delenv("TORCH_REDUCE_CUDA", raising=False)
        return cuda_choice.architectures()

    return architectures


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        (("12.6",), "7.5 8.0 8.7 9.0+PTX"),
        (("12.8",), "7.5 8.0 8.7 9.0 10.0 12.0+PTX"),
        (("13.0",), "7.5 8.0 8.7 9.0 10.0 11.0 12.0+PTX"),
        (("13.0", [(9, 0), (8, 6), (9, 0)]), "8.6 9.0+PTX"),
        (("13.0", [(8, 9)], "native"), "8.9+PTX"),
        (("12.6", [(7, 0)]), "7.0+PTX"),
        (("12.6", [(6, 1), (8, 6)]), "8.6+PTX"),
        (("12.6", [(12, 0)]), "9.0+PTX"),
        (("12.6", [(6, 1)], "6.0;7.5 9.0a 10.0 12.0+PTX"), "7.5 9.0a 9.0+PTX"),
        (("13.0", [], "Pascal;Volta;Ampere"), "8.0 8.6+PTX"),
        (("12.6", [], "Blackwell"), "9.0+PTX"),
    ],
)
def test_architectures(machine, expected, choose):
    assert choose(*machine) == expected


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        (("12.1",), "is CUDA 12.1, before 12.4"),
        (("11.8",), "is CUDA 11.8, before 12.4"),
        (("12.6", [], "", "13.0"), r"not of torch's major CUDA version \(13.0\)"),
        (("12.6", [(6, 1)]), "architecture 6.1 is too old.*7.0 is the oldest"),
        (("13.0", [(7, 0)]), "architecture 7.0 is too old.*7.5 is the oldest"),
        (("12.6", [], "5.2 6.0+PTX"), "architecture 5.2 6.0 is too old"),
    ],
)
def test_reasons_to_build_without_cuda(machine, reason, choose):
    with pytest.raises(cuda_choice.NoCudaError, match=reason):
        choose(*machine)


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
@pytest.mark.parametrize(
    "flags",
    [
        "-Ofast",
        "-ffast-math",
        "-ffast-math -fno-finite-math-only",
        "-funsafe-math-optimizations",
        "-fassociative-math -fno-signed-zeros",
        "-freciprocal-math",
        "-ffinite-math-only",
        "-fno-signed-zeros",
    ],
)
def test_the_sources_refuse_inexact_arithmetic(compiler, flags):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    header = ROOT / "csrc" / "exact" / "portability.h"
    command = [compiler, "-std=c++20", "-fno-trapping-math", "-fsyntax-only", "-xc++", header]
    run(*command)
    assert "relies on IEEE 754" in run(*command, *flags.split(), check=False)


@pytest.mark.parametrize(
    ("variable", "flag"),
    [
        ("CFLAGS", "-funsafe-math-optimizations"),
        ("LDFLAGS", "-Ofast"),
        ("NVCC_APPEND_FLAGS", "-use_fast_math"),
        ("NVCC_PREPEND_FLAGS", "-ftz=true"),
    ],
)
def test_the_build_refuses_inexact_flags(variable, flag, monkeypatch):
    monkeypatch.setenv(
        variable, "-O2 -fno-fast-math -fno-math-errno -ftz=false --Ofast-compile=max"
    )
    float_flags.refuse_inexact_flags()
    monkeypatch.setenv(variable, f"{os.environ[variable]} {flag}")
    with pytest.raises(SystemExit, match=f"take {flag} out of {variable}"):
        float_flags.refuse_inexact_flags()


def test_the_suite_does_not_pass_over_a_gpu_in_silence(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        random_cases, "build_record", lambda: {"cuda": None, "why_no_cuda": "of this"}
    )
    monkeypatch.delenv("TORCH_REDUCE_CUDA", raising=False)
    with pytest.raises(RuntimeError, match="cannot use it, as of this"):
        random_cases.devices()
    monkeypatch.setenv("TORCH_REDUCE_CUDA", "0")
    assert random_cases.devices() == ["cpu"]


@pytest.mark.slow
def test_setup_stops_before_it_compiles(tmp_path):
    command = ["setup.py", "build_ext", "--build-temp", tmp_path, "--build-lib", tmp_path]
    assert "out of LDFLAGS" in python(*command, cwd=ROOT, check=False, LDFLAGS="-ffast-math")
    assert not list(tmp_path.iterdir())
