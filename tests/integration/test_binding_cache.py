"""An import under a torch that the build did not see.

The compiler is a stand-in that copies the checkout's binding. test_install.py uses the real one.
"""

import dataclasses
import fcntl
import os
import platform
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from processes import ROOT, python

import torch_reduce as tr
from torch_reduce._binding import cache, compiler
from torch_reduce._binding.record import BINDING, CORE
from torch_reduce._library import RECORD, TORCH

COMPILER = f"""#!/bin/bash
[[ " $* " == *" -fsyntax-only "* ]] && exit
echo "$*" >> "$0.log"
while [ "$1" != -o ]; do shift; done
head -c 5000 "{tr.library_path()}" > "$2"
eval "$HALFWAY"
cat "{tr.library_path()}" > "$2"
"""
USE = "import torch, torch_reduce as tr; print(tr.sum(torch.ones(7)).item(), tr.library_path())"
WITH_GPU = "import torch; torch.cuda.device_count = lambda: 1; "


class Machine:
    """A copy of the package whose binding is for another torch, with a cache and a compiler."""

    def __init__(self, folder):
        self.package = folder / "site packages" / "torch_reduce"
        shutil.copytree(ROOT / "torch_reduce", self.package)
        (self.package / BINDING).write_text("for another torch")
        self.record(torch=dataclasses.replace(TORCH, version="2.8.0", commit="another"))
        self.cache = folder / "cache"
        self.compiler = folder / "compiler"
        self.compiler.write_text(COMPILER)
        self.compiler.chmod(0o755)
        self.variables = {"CXX": str(self.compiler), "TORCH_REDUCE_CACHE": str(self.cache)}

    def record(self, **changes):
        dataclasses.replace(RECORD, **changes).write(self.package)

    def python(self, *arguments, **options):
        options = self.variables | {"PYTHONDONTWRITEBYTECODE": "1"} | options
        return python(*arguments, cwd=self.package.parent, **options)

    def binding(self, record=RECORD, torch_build=TORCH):
        return cache.cached_binding(self.package, record, Path(torch.__path__[0]), torch_build)

    def compilations(self):
        log = self.compiler.with_suffix(".log")
        return log.read_text().splitlines() if log.exists() else []

    def entries(self):
        return list(self.cache.glob("[!.]*"))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path)
    for name, value in machine.variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("TORCH_REDUCE_CUDA", raising=False)
    return machine


def lines_of_ours(output):
    return [line for line in output.splitlines() if line.startswith("torch_reduce:")]


@pytest.mark.slow
def test_eight_ranks_compile_once_and_leave_the_package_alone(machine):
    def files():
        return {path: path.stat().st_mtime_ns for path in machine.package.parent.rglob("*")}

    before = files()
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda _: machine.python("-c", USE, HALFWAY="sleep 2"), range(8)))
    (entry,) = machine.entries()
    assert all(f"7.0 {entry / BINDING}" in output for output in outputs)
    assert all(len(lines_of_ours(output)) <= 1 for output in outputs)
    (line,) = (line for line in lines_of_ours("".join(outputs)) if "waiting" not in line)
    assert torch.__version__ in line and str(machine.cache) in line
    assert len(machine.compilations()) == 1
    assert files() == before


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_the_import_after_an_interrupted_one_compiles_again(machine, stop):
    machine.python("-c", USE, check=False, HALFWAY=f"kill -{int(stop)} $PPID; exit 1")
    assert "7.0 " in machine.python("-c", USE)
    assert len(machine.compilations()) == 2
    assert len(machine.entries()) == 1


def test_a_process_that_waits_for_another_says_so(machine, monkeypatch):
    entry = machine.binding().parent
    shutil.rmtree(entry)
    (lock,) = machine.cache.glob(".*.lock")
    said = []
    with lock.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        monkeypatch.setattr(cache, "_say", lambda news: (said.append(news), held.close()))
        assert machine.binding().exists()
    assert said[0] == f"waiting for the process that is making {entry}"


@pytest.mark.slow
def test_an_image_needs_its_compiler_only_once(machine):
    message = machine.python("-c", USE, check=False, CXX="absent++")
    for part in ("ImportError", torch.__version__, "apt install g++", "-m torch_reduce"):
        assert part in message
    assert "reduce.mean" in machine.python("-m", "torch_reduce", "--points", 10)
    output = machine.python("-c", USE, CXX="absent++")
    assert "7.0 " in output and not lines_of_ours(output)


@pytest.mark.slow
def test_a_cache_that_cannot_be_made_is_named(machine):
    message = machine.python("-c", USE, check=False, TORCH_REDUCE_CACHE="/dev/null/cache")
    assert "ImportError" in message and "/dev/null/cache" in message
    assert "Set TORCH_REDUCE_CACHE" in message


@pytest.mark.slow
def test_kernels_of_another_cuda_stop_the_import_only_where_there_is_a_gpu(machine):
    machine.record(torch=None, cuda="9.2", architectures="7.0")
    message = machine.python("-c", WITH_GPU + USE, check=False)
    for part in ("ImportError", torch.__version__, "pip install --force-reinstall"):
        assert part in message
    assert not machine.compilations()
    assert "7.0 " in machine.python("-c", WITH_GPU + USE, TORCH_REDUCE_CUDA="0")
    assert "7.0 " in machine.python("-c", USE, CUDA_VISIBLE_DEVICES="")
    (command,) = machine.compilations()
    assert "REDUCE_WITH_CUDA" not in command


@pytest.mark.parametrize(
    ("kernels", "change", "reason"),
    [
        ("13.0", {"cuda": "13.2"}, None),
        ("13.2", {"cuda": "13.0"}, None),
        ("13.0", {"cuda": "12.8"}, "built with CUDA 13.0, but torch 2.9.1 has CUDA 12.8"),
        ("13.0", {}, "torch 2.9.1 has no CUDA support"),
        ("13.0", {"rocm": "7.0"}, "torch 2.9.1 is for ROCm"),
        (None, {"cuda": "13.0"}, "of this"),
    ],
)
def test_the_binding_has_cuda_if_the_kernels_fit_the_torch(machine, kernels, change, reason):
    record = dataclasses.replace(RECORD, cuda=kernels, why_no_kernels="of this")
    running = dataclasses.replace(TORCH, **{"version": "2.9.1", "cuda": None} | change)
    assert reason in record.why_no_cuda(running) if reason else not record.why_no_cuda(running)
    machine.binding(record, running)
    assert ("-DREDUCE_WITH_CUDA" in machine.compilations()[0]) == (reason is None)


def test_whatever_matters_gets_another_entry(machine, monkeypatch, tmp_path):
    bindings = [machine.binding()]
    assert machine.binding() == bindings[0]
    bindings.append(machine.binding(dataclasses.replace(RECORD, digest="another")))
    for change in ({"version": "2.99.0"}, {"commit": "another"}, {"cuda": "14.0"}):
        bindings.append(machine.binding(RECORD, dataclasses.replace(TORCH, **change)))
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.17"))
    bindings.append(machine.binding())
    monkeypatch.setattr(compiler, "__file__", __file__)
    bindings.append(machine.binding())
    assert len(set(bindings)) == len(machine.compilations()) == 7
    assert all(binding.exists() for binding in bindings)


def test_a_failed_compilation_shows_its_output_and_leaves_nothing(machine, monkeypatch):
    monkeypatch.setenv("HALFWAY", "echo out of memory >&2; exit 4")
    with pytest.raises(compiler.CompilerError, match="status 4:\nout of memory"):
        machine.binding()
    assert not machine.entries()


@pytest.mark.parametrize("name", [BINDING, CORE])
def test_an_entry_that_has_lost_a_file_is_made_again(machine, name):
    lost = machine.binding().with_name(name)
    whole = lost.read_bytes()
    lost.unlink()
    assert machine.binding().with_name(name).read_bytes() == whole


def test_an_entry_that_another_user_can_change_is_refused(machine):
    before = os.umask(0)
    try:
        binding = machine.binding()
    finally:
        os.umask(before)
    binding.chmod(0o777)
    with pytest.raises(PermissionError, match="another user can change"):
        machine.binding()
    if os.geteuid() == 0:
        binding.chmod(0o755)
        os.chown(binding.parent, 12345, -1)
        with pytest.raises(PermissionError, match="another user can change"):
            machine.binding()


def test_the_cache_is_the_users_own(monkeypatch):
    for name in ("TORCH_REDUCE_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", "/home/someone")
    assert cache.cache_folder() == Path("/home/someone/.cache/torch_reduce")
    monkeypatch.setenv("XDG_CACHE_HOME", "/scratch")
    assert cache.cache_folder() == Path("/scratch/torch_reduce")
