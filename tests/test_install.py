"""Each way to install, tried outside the checkout. The builds run only with --install."""

import json
import shutil
import site
import zipfile

import pytest
import torch
from processes import ROOT, python, run

from torch_reduce._library import build_record

pytestmark = pytest.mark.slow
RELEASE = ".".join(torch.__version__.split(".")[:2])
# The CPU-only build takes the same route in half the time.
OUTSIDE = {"PYTHONPATH": None, "TORCH_REDUCE_CUDA": "0"}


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


def environment(folder, with_torch):
    """A new environment's Python. It borrows this one's torch, to spare the download."""
    python("-m", "venv", folder / "env")
    if with_torch:
        (packages,) = (folder / "env").glob("lib/*/site-packages")
        (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return folder / "env" / "bin" / "python"


def install_and_demonstrate(interpreter, what, folder):
    run(interpreter, "-m", "pip", "install", what, cwd=folder, **OUTSIDE)
    output = run(interpreter, "-m", "torch_reduce", "--points", 1000, cwd=folder, **OUTSIDE)
    assert "CPU only, as TORCH_REDUCE_CUDA is 0" in output
    assert "reduce.mean" in output
    return output


def test_a_wheel(source, tmp_path):
    python("-m", "pip", "wheel", "--no-deps", "-w", tmp_path, source, cwd=tmp_path, **OUTSIDE)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        (metadata,) = (name for name in archive.namelist() if name.endswith("METADATA"))
        assert f"Requires-Dist: torch=={RELEASE}.*" in archive.read(metadata).decode()
    install_and_demonstrate(environment(tmp_path, with_torch=True), wheel, tmp_path)


def test_an_sdist_keeps_the_installed_torch(source, tmp_path):
    python(
        "-m", "build", "--sdist", "--no-isolation", "-o", tmp_path, source, cwd=tmp_path, **OUTSIDE
    )
    (sdist,) = tmp_path.glob("*.tar.gz")
    output = install_and_demonstrate(environment(tmp_path, with_torch=True), sdist, tmp_path)
    assert f"built for torch {torch.__version__}" in output
    assert not list(tmp_path.glob("env/lib/*/site-packages/torch"))


def test_a_git_url_brings_a_torch(source, tmp_path):
    install_and_demonstrate(
        environment(tmp_path, with_torch=False), f"git+file://{source}", tmp_path
    )
    assert list(tmp_path.glob("env/lib/*/site-packages/torch"))
    shutil.rmtree(tmp_path / "env")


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
