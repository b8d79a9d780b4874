"""The torch and the GPUs that a build is for.

Installers build in an environment of their own, which has no torch. So the interpreter of the
user's environment is asked, in another process. Nothing here can change the user's torch. If the
wrong torch is found, or none, the import compiles the right binding, or says what to run.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path

from build_support import ROOT
from torch_reduce._binding.record import TorchBuild, version_numbers

Version = tuple[int, int]


@dataclass(frozen=True)
class Target:
    torch: TorchBuild | None
    torch_folder: Path | None
    gpus: list[Version]  # the compute capability of each visible GPU
    # Whether the build will run only here, so that it needs kernels only if there is a GPU.
    for_this_machine: bool = False


def describe_torch() -> None:
    """Prints a last line of JSON about this interpreter's torch, if it has one."""
    if find_spec("torch"):
        import torch

        visible = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
        gpus = [torch.cuda.get_device_capability(number) for number in visible]
        print(json.dumps([asdict(TorchBuild.of(torch)), os.path.dirname(torch.__file__), gpus]))


def users_interpreter() -> Path:
    """The interpreter that an installer is probably installing for, if it builds with another.

    uv builds with a temporary interpreter, and does not name the user's. So this follows uv's own
    order: an activated environment, the nearest .venv, and then any Python on PATH.
    """
    on_path = [Path(folder).parent for folder in os.get_exec_path()]
    on_path = [prefix for prefix in on_path if prefix.resolve() != Path(sys.prefix).resolve()]
    activated = [prefix for prefix in on_path if (prefix / "pyvenv.cfg").exists()]
    if "CONDA_PREFIX" in os.environ and os.environ.get("CONDA_DEFAULT_ENV") != "base":
        activated.append(Path(os.environ["CONDA_PREFIX"]))
    started_in = Path(os.environ.get("PWD", "."))
    nearby = [folder / ".venv" for folder in (started_in, *started_in.parents)]
    likely = [prefix / "bin" / "python3" for prefix in activated + nearby + on_path]
    return next(filter(Path.exists, likely), Path(sys.executable))


def gpus_of_driver() -> list[Version]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True).stdout
    return [version_numbers(line) for line in re.findall(r"^\d+\.\d$", answer, re.MULTILINE)]


def find_target(for_this_machine: bool = False) -> Target:
    environment, interpreter = dict(os.environ), Path(sys.executable)
    if "pip-build-env" in environment.get("PYTHONPATH", ""):
        # pip builds with the user's interpreter, and hides its packages by these two variables.
        del environment["PYTHONPATH"]
        environment.pop("PYTHONNOUSERSITE", None)
    elif not (for_this_machine or find_spec("torch")):
        interpreter = users_interpreter()
    script = "from build_support.target import describe_torch; describe_torch()"
    answer = subprocess.run(
        [interpreter, "-c", script], cwd=ROOT, env=environment, stdout=subprocess.PIPE
    )
    if answer.returncode != 0 or not answer.stdout:
        return Target(None, None, gpus_of_driver(), for_this_machine)
    torch, folder, gpus = json.loads(answer.stdout.splitlines()[-1])
    return Target(TorchBuild(**torch), Path(folder), [*map(tuple, gpus)], for_this_machine)
