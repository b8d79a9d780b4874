"""Each way to install, tried outside the checkout. The builds run only with --install."""

import json
import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from processes import ROOT, python, run

from torch_reduce._library import build_record

pytestmark = pytest.mark.slow
RELEASE = ".".join(torch.__version__.split(".")[:2])
# A CPU-only build goes through the same steps as a CUDA build, in half the time.
OUTSIDE = {"PYTHONPATH": None, "VIRTUAL_ENV": None, "TORCH_REDUCE_CUDA": "0"}


@pytest.fixture
def source(request, tmp_path):
    """A git repository of the files that a clone would have."""
    if not request.config.getoption("--install"):
        pytest.skip("pass --install; it needs a package index and takes minutes")
    folder = tmp_path / "source"
    for name in run(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT
    ).splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    run("git", "init", "--quiet", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-qm", "Copy", cwd=folder)
    return folder


def environment_with_torch(prefix):
    """The Python of a new environment, which borrows the current packages to spare the download."""
    python("-m", "venv", "--without-pip", prefix)
    (packages,) = prefix.glob("lib/*/site-packages")
    for entry in Path(torch.__file__).parents[1].iterdir():
        # uv does not see a package whose .dist-info folder is a link.
        borrow = shutil.copytree if entry.suffix == ".dist-info" else os.symlink
        borrow(entry, packages / entry.name)
    return prefix / "bin" / "python"


def demonstrate(interpreter, folder):
    output = run(interpreter, "-m", "torch_reduce", "--points", 1000, cwd=folder, **OUTSIDE)
    assert "CPU only, as TORCH_REDUCE_CUDA is 0" in output
    assert "reduce.mean" in output
    return output


def uv_install(*arguments, folder, active=None, on_path=None, check=True):
    """Runs uv as from a shell in `folder`, with no environment activated except `active`."""
    uv = pytest.importorskip("uv").find_uv_bin()
    path = [p for p in os.get_exec_path() if not (Path(p).parent / "pyvenv.cfg").exists()]
    shell = OUTSIDE | {"PWD": str(folder), "CONDA_PREFIX": None, "UV_CACHE_DIR": str(folder / "uv")}
    shell |= {"VIRTUAL_ENV": active and str(active), "VIRTUAL_ENV_PROMPT": active and active.name}
    if active or on_path:
        path.insert(0, str((active or on_path) / "bin"))
    shell["PATH"] = os.pathsep.join(path)
    return run(uv, "pip", "install", *arguments, cwd=folder, check=check, **shell)


def packages_changed(output):
    return re.findall(r"^ [-+~] ([\w-]+)", output, re.M)


# The longest test comes first. The test after it is bound to the same worker, so that test should
# be a short one.
def test_a_git_url_brings_a_torch(source, tmp_path):
    """Uses free-threaded Python, if it is installed."""
    run(shutil.which("python3.14t") or sys.executable, "-m", "venv", tmp_path / "env")
    interpreter = tmp_path / "env" / "bin" / "python"
    run(interpreter, "-m", "pip", "install", f"git+file://{source}", cwd=tmp_path, **OUTSIDE)
    demonstrate(interpreter, tmp_path)
    assert list(tmp_path.glob("env/lib/*/site-packages/torch"))
    shutil.rmtree(tmp_path / "env")


def test_uv_finds_an_environment_that_is_not_activated_or_says_how(source, tmp_path):
    elsewhere = ["--dry-run", "--python", environment_with_torch(tmp_path / "env"), source]
    assert "--no-build-isolation" in uv_install(*elsewhere, folder=tmp_path, check=False)
    output = uv_install(*elsewhere, "--no-build-isolation", folder=tmp_path)
    assert packages_changed(output) == ["torch-reduce"]
    environment_with_torch(tmp_path / ".venv")
    assert packages_changed(uv_install("--dry-run", ".", folder=source)) == ["torch-reduce"]
    python("-m", "venv", "--without-pip", tmp_path / "tools")
    output = uv_install("--dry-run", ".", folder=source, on_path=tmp_path / "tools", check=False)
    assert "--no-build-isolation" in output


def test_pip_keeps_the_installed_torch(source, tmp_path):
    build = ["-m", "build", "--sdist", "--no-isolation", "-o", tmp_path, source]
    python(*build, cwd=tmp_path, **OUTSIDE)
    (sdist,) = tmp_path.glob("*.tar.gz")
    interpreter = environment_with_torch(tmp_path / "env")

    def pip(*arguments):
        return run(interpreter, "-m", "pip", *arguments, "--no-cache-dir", cwd=tmp_path, **OUTSIDE)

    assert re.search(r"Would install torch_reduce-\S+$", pip("install", "--dry-run", sdist), re.M)
    pip("wheel", "--no-deps", sdist)
    (wheel,) = tmp_path.glob("*-py3-none-linux_*.whl")
    with zipfile.ZipFile(wheel) as archive:
        (metadata,) = (name for name in archive.namelist() if name.endswith("METADATA"))
        assert f"Requires-Dist: torch=={RELEASE}.*" in archive.read(metadata).decode()
    pip("install", wheel)
    assert f"built for torch {torch.__version__}" in demonstrate(interpreter, tmp_path)


def test_uv_keeps_the_torch_of_an_activated_environment(source, tmp_path):
    interpreter = environment_with_torch(tmp_path / "env")
    output = uv_install(source, folder=tmp_path, active=tmp_path / "env")
    assert packages_changed(output) == ["torch-reduce"]
    assert f"built for torch {torch.__version__}" in demonstrate(interpreter, tmp_path)


@pytest.mark.parametrize("change", [{"torch": "2.3.1"}, {"cuda": "9.2"}])
def test_a_mismatch_gives_both_versions_and_the_fix(change, tmp_path):
    record = shutil.copytree(ROOT / "torch_reduce", tmp_path / "torch_reduce") / "build.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    message = python("-c", "import torch_reduce", cwd=tmp_path, check=False).splitlines()[-1]
    for part in (
        "ImportError",
        *change.values(),
        torch.__version__,
        "pip install --force-reinstall",
    ):
        assert part in message


def test_a_build_without_cuda_refuses_cuda_tensors():
    if build_record()["cuda"] or not torch.cuda.is_available():
        pytest.skip("needs a CUDA device and a build with TORCH_REDUCE_CUDA=0")
    with pytest.raises(RuntimeError, match=r"built without CUDA.*Install the CUDA toolkit"):
        torch.ops.reduce.sum(torch.ones(3, device="cuda"))
