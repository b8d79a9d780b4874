"""What the build decides from torch, the toolkit, the GPUs and the flags. All are stand-ins."""

import os
import platform
import re
import shutil
import sys
from pathlib import Path

import pytest
import random_cases
import torch
from processes import ROOT, python, run

from build_support import choice, float_flags, toolkit
from build_support.architectures import PTX_VERSIONS, Architecture, gencode_flags
from build_support.libraries import announcement
from build_support.machine import check_machine
from build_support.target import Target, find_target, users_interpreter
from torch_reduce._binding.record import TorchBuild
from torch_reduce._library import TORCH

CUDA_12 = [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90]
TOOLKITS = {
    "11.8": CUDA_12,
    "12.1": CUDA_12,
    "12.6": CUDA_12,
    "12.8": [*CUDA_12, 100, 101, 120],
    "13.0": [75, 80, 86, 87, 88, 89, 90, 100, 110, 103, 120, 121],
}


def install_toolkit(home, release, complaint="", runtime="!<arch>\n"):
    known = "\n".join(f"compute_{number}" for number in TOOLKITS[release])
    nvcc = home / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(
        f"""#!/bin/sh
        case $1 in
          --version) echo "Cuda compilation tools, release {release}, V{release}.1";;
          --list-gpu-arch) echo "{known}";;
          *) echo "{complaint}"; [ -z "{complaint}" ];;
        esac"""
    )
    nvcc.chmod(0o755)
    (home / "lib").mkdir()
    (home / "lib" / "libcudart_static.a").write_text(runtime)


def target(cuda="13.0", gpus=(), rocm=None, version="2.11.0", **options):
    return Target(TorchBuild(version, "", cuda, rocm), Path(), list(gpus), **options)


@pytest.fixture(autouse=True)
def _bare_machine(tmp_path, monkeypatch):
    """An x86 machine that has no toolkit, and none of the build's variables."""
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    for name in ("TORCH_REDUCE_CUDA", "TORCH_CUDA_ARCH_LIST"):
        monkeypatch.delenv(name, raising=False)
    without_nvcc = [folder for folder in sys.path if not any(Path(folder).glob("nvidia/*/bin"))]
    monkeypatch.setattr(sys, "path", without_nvcc)
    monkeypatch.setattr(toolkit, "FETCHED", tmp_path / "fetched")
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.36"))


@pytest.fixture
def choose(tmp_path, monkeypatch):
    def architectures(release, gpus=(), arch_list="", torch_cuda=None):
        install_toolkit(tmp_path / "toolkit", release)
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", arch_list)
        monkeypatch.setenv("TORCH_REDUCE_CUDA", "1")
        return " ".join(map(str, choice.choose(target(torch_cuda or release, gpus)).architectures))

    return architectures


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        (("12.6",), "7.5 8.0 9.0+PTX"),
        (("12.8",), "7.5 8.0 9.0 10.0 12.0+PTX"),
        (("13.0",), "7.5 8.0 9.0 10.0 12.0+PTX"),
        (("13.0", [(8, 9)], "all"), "7.5 8.0 9.0 10.0 12.0+PTX"),
        (("13.0", [(9, 0), (8, 6), (9, 0)]), "8.6 9.0+PTX"),
        (("13.0", [(8, 9)], "native"), "8.9+PTX"),
        (("12.6", [(7, 0)]), "7.0+PTX"),
        (("12.6", [(6, 1), (8, 6)]), "8.6+PTX"),
        (("12.6", [(12, 0)]), "9.0+PTX"),
        (("12.8", [(10, 3)]), "10.0+PTX"),
        (("12.6", [(8, 8)]), "8.6+PTX"),
        (("12.6", [(6, 1)], "6.0;7.5 9.0a 10.0 12.0+PTX"), "7.5 9.0a 9.0+PTX"),
        (("13.0", [], "Pascal;Volta;Ampere"), "8.0 8.6+PTX"),
        (("12.6", [], "Blackwell"), "9.0+PTX"),
    ],
)
def test_architectures(machine, expected, choose):
    assert choose(*machine) == expected


def test_only_arm_gets_the_jetsons(choose, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert choose("13.0") == "7.5 8.0 8.7 9.0 10.0 11.0 12.0+PTX"


def test_architectures_share_their_ptx():
    entries = "7.0 7.5 8.0 8.9 9.0 9.0a 10.0 12.0+PTX"
    assert gencode_flags([Architecture.parse(entry) for entry in entries.split()]) == [
        "-gencode=arch=compute_70,code=[sm_70]",
        "-gencode=arch=compute_75,code=[sm_75]",
        "-gencode=arch=compute_80,code=[sm_80,sm_89]",
        "-gencode=arch=compute_90,code=[compute_90,sm_100,sm_120,sm_90]",
        "-gencode=arch=compute_90a,code=[sm_90a]",
    ]


def test_the_sources_tell_apart_only_the_shared_versions_of_ptx():
    texts = [path.read_text() for path in (ROOT / "csrc").rglob("*.*")]
    uses = {use for text in texts for use in re.findall(r"__CUDA_ARCH\w* *[<>=!].*", text)}
    assert uses == {f"__CUDA_ARCH__ >= {major}{minor}0" for major, minor in PTX_VERSIONS}


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        (("12.1",), "is CUDA 12.1, before 12.4"),
        (("11.8",), "is CUDA 11.8, before 12.4"),
        (("12.6", [], "", "13.0"), "is CUDA 12.6, but torch needs CUDA 13"),
        (("12.6", [(6, 1)]), "architecture 6.1 is too old.*7.0 is the oldest"),
        (("13.0", [(7, 0)]), "architecture 7.0 is too old.*7.5 is the oldest"),
        (("12.6", [], "5.2 6.0+PTX"), "architecture 5.2 6.0 is too old"),
        (("13.0", [], "sm_90"), "TORCH_CUDA_ARCH_LIST holds sm_90"),
    ],
)
def test_reasons_why_there_can_be_no_kernels(machine, reason, choose):
    with pytest.raises(SystemExit, match=reason):
        choose(*machine)


@pytest.mark.parametrize(
    ("machine", "advice"),
    [
        (target("12.8", [(8, 9)]), "conda create .* cuda-version=12.8 cuda-nvcc-impl"),
        (target("13.0", [(8, 9)]), r"pip install --target .*cuda-toolkit\[.*\]==13.0.*"),
        (Target(None, None, [(8, 9)]), "no CUDA toolkit was found"),
        (target(None, rocm="7.0"), "is for ROCm"),
    ],
)
def test_a_gpu_without_kernels_stops_the_build(machine, advice, monkeypatch):
    with pytest.raises(SystemExit, match=f"(?s){advice}.*TORCH_REDUCE_CUDA=0"):
        choice.choose(machine)
    monkeypatch.setenv("TORCH_REDUCE_CUDA", "0")
    assert choice.choose(machine).toolkit is None
    assert choice.nvcc_requirements(machine) == []


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        (target("12.8"), "no CUDA toolkit was found"),
        (target(None), "torch 2.11.0 has no CUDA support"),
        (target(for_this_machine=True), "no GPU was visible"),
    ],
)
def test_with_no_gpu_the_build_may_be_for_the_cpu(machine, reason):
    assert choice.nvcc_requirements(machine) == []
    assert f"the CPU code alone, as {reason}" in announcement(choice.choose(machine))


@pytest.mark.parametrize(
    ("machine", "asked", "glibc", "version"),
    [
        (target("13.1"), "", "2.41", "13.1"),
        (target("13.1"), "", "2.42", "13.2"),
        (target("13.3"), "", "2.42", "13.3"),
        (Target(None, None, []), "", "2.36", "13.0"),
        (target(gpus=[(9, 0)], for_this_machine=True), "", "2.36", "13.0"),
        (target(for_this_machine=True), "1", "2.36", "13.0"),
    ],
)
def test_which_nvcc_is_fetched(machine, asked, glibc, version, monkeypatch):
    monkeypatch.setenv("TORCH_REDUCE_CUDA", asked)
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", glibc))
    requirement = f"cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]=={version}.*"
    assert choice.nvcc_requirements(machine) == [requirement]


@pytest.mark.parametrize(
    "unusable", [("12.8",), ("13.0", "unsupported GNU version"), ("13.0", "", "damaged")]
)
def test_a_fetched_nvcc_replaces_an_unusable_toolkit(unusable, tmp_path):
    install_toolkit(tmp_path / "toolkit", *unusable)
    assert choice.nvcc_requirements(target())
    fetched = tmp_path / "packages" / "nvidia" / "cu13"
    install_toolkit(fetched, "13.0")
    sys.path.append(str(tmp_path / "packages"))
    assert choice.nvcc_requirements(target()) == []
    said = announcement(choice.choose(target(gpus=[(8, 9)])))
    assert re.search(rf"(?s)about \d+ min.*kernels for 8.9\+PTX .*{fetched}.*torch 2.11.0", said)


def test_an_old_torch_stops_the_build():
    with pytest.raises(SystemExit, match=r"needs torch 2\.8 or newer, but found 2\.7\.1"):
        choice.choose(target(version="2.7.1"))


@pytest.mark.parametrize("entry", ["build_support", "build_support.machine"])
def test_a_mac_stops_the_build(entry):
    mac = "sys.platform, platform.system = 'darwin', lambda: 'Darwin'; del os.sched_getaffinity"
    start = f"runpy.run_module('{entry}', run_name='__main__')"
    output = python("-c", f"import os, platform, runpy, sys; {mac}; {start}", check=False)
    assert output == "torch_reduce runs only on Linux, and this is macOS\n"


def test_make_checks_the_machine_before_it_downloads(tmp_path):
    unset = {"PYTHON": None, "MAKEFLAGS": None}
    output = run("make", f"VENV={tmp_path}/env", cwd=ROOT, check=False, CXX="absent++", **unset)
    assert "apt install g++" in output and not (tmp_path / "env").exists()


def test_the_guess_of_an_environment_follows_uvs_order(tmp_path, monkeypatch):
    pythons = [tmp_path / name / "bin" / "python3" for name in ("env", "conda", ".venv", "usr")]
    for path in pythons:
        path.parent.mkdir(parents=True)
        path.touch()
    (tmp_path / "env" / "pyvenv.cfg").touch()
    monkeypatch.setenv("PATH", f"{sys.prefix}/bin:{pythons[3].parent}:{pythons[0].parent}")
    monkeypatch.setenv("CONDA_PREFIX", str(tmp_path / "conda"))
    monkeypatch.setenv("CONDA_DEFAULT_ENV", "project")
    monkeypatch.setenv("PWD", str(tmp_path / "project"))
    for path in pythons:
        assert users_interpreter() == path
        path.unlink()


@pytest.mark.slow
def test_the_real_package_loads_after_build_support():
    script = "import build_support.toolkit, torch, torch_reduce as tr; print(tr.sum(torch.ones(7)))"
    assert "tensor(7.)" in python("-c", script)
    assert "--only" in python("-m", "benchmarks", "--help", cwd=ROOT)


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("CXX", "absent++", r"no C\+\+ compiler named absent.*apt install g\+\+"),
        ("CXX", "false", r"must have C\+\+20 and OpenMP.*apt install g\+\+"),
        ("TORCH_REDUCE_CUDA", "off", "TORCH_REDUCE_CUDA is off, not 0 or 1"),
    ],
)
def test_a_bad_setting_stops_the_build(variable, value, message, monkeypatch):
    monkeypatch.setenv(variable, value)
    with pytest.raises(SystemExit, match=message):
        check_machine()


@pytest.mark.slow
def test_the_target_is_this_interpreters_torch():
    found = find_target()
    assert (found.torch, found.torch_folder) == (TORCH, Path(torch.__path__[0]))
    assert len(found.gpus) == torch.cuda.device_count()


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
    monkeypatch.setattr(random_cases, "WHY_NO_CUDA", "of this")
    with pytest.raises(RuntimeError, match="cannot use it, as of this"):
        random_cases.devices()
    monkeypatch.setenv("TORCH_REDUCE_CUDA", "0")
    assert random_cases.devices() == ["cpu"]


@pytest.mark.slow
def test_setup_stops_before_it_compiles(tmp_path):
    command = ["setup.py", "build_ext", "--build-temp", tmp_path, "--build-lib", tmp_path]
    assert "out of LDFLAGS" in python(*command, cwd=ROOT, check=False, LDFLAGS="-ffast-math")
    assert not list(tmp_path.iterdir())
