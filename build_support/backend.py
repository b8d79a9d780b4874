"""setuptools' build backend, made to build against the torch that the user already has.

Installers build in an isolated environment. Listing torch as a build requirement would fetch the
newest torch there. The library would then not load with the user's torch, or would replace it.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from setuptools import build_meta

Settings = dict[str, Any] | None

DESCRIBE = """import importlib.util, os, sys
torch = importlib.util.find_spec("torch")
print(os.path.realpath(sys.base_prefix), torch.origin if torch else "", sep="\\n")"""
UNKNOWN_TARGET = (
    "torch_reduce cannot tell which environment uv is installing into, and a guess could replace "
    "its torch. Activate that environment, or install torch, setuptools>=77 and ninja there and "
    "pass --no-build-isolation."
)


def likely_interpreters() -> list[Path]:
    """The interpreters that may belong to the environment that is being installed into.

    pip builds with that environment's interpreter, but uv and `build` use a temporary one.
    """
    if "pip-build-env" in os.environ.get("PYTHONPATH", ""):
        return [Path(sys.executable)]
    # uv overwrites VIRTUAL_ENV, but an activated environment shows in PATH too.
    on_path = [Path(folder).parent for folder in os.get_exec_path()]
    others = [prefix for prefix in on_path if prefix.resolve() != Path(sys.prefix).resolve()]
    prefixes = [prefix for prefix in others if (prefix / "pyvenv.cfg").exists()][:1]
    # Activating an environment sets VIRTUAL_ENV_PROMPT. Without that variable, uv may have chosen
    # conda's environment or the nearest .venv in place of the environment on PATH.
    if not prefixes or "VIRTUAL_ENV_PROMPT" not in os.environ:
        started_in = Path(os.environ.get("PWD", "."))
        nearby = [folder / ".venv" for folder in (started_in, *started_in.parents)]
        nearest = [prefix for prefix in nearby if prefix.exists()][:1]
        conda = [Path(os.environ["CONDA_PREFIX"])] if os.environ.get("CONDA_PREFIX") else []
        is_base = os.environ.get("CONDA_DEFAULT_ENV") == "base"
        prefixes += (nearest or conda) if is_base else (conda or nearest)
    return [
        prefix / "bin" / "python" for prefix in prefixes if (prefix / "bin" / "python").exists()
    ]


def expose_installed_torch() -> bool:
    """Makes the target environment's torch importable, and says whether there is one."""
    if importlib.util.find_spec("torch"):
        return True
    # These two variables are all that isolates a pip build.
    outside = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    answers = [
        subprocess.check_output([interpreter, "-c", DESCRIBE], env=outside, text=True).splitlines()
        for interpreter in likely_interpreters()
    ]
    # A temporary environment is made from the same base Python as the target, which rules out the
    # candidates with another base.
    origins = {origin for *_, base, origin in answers if base == os.path.realpath(sys.base_prefix)}
    if len(origins) != 1 and "UV" in os.environ:
        sys.exit(UNKNOWN_TARGET)
    folders = sorted(
        str(Path(origin).parents[1]) for origin in origins if origin.endswith("__init__.py")
    )
    sys.path += folders[:1]
    return bool(folders)


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return [] if expose_installed_torch() else ["torch>=2.8"]


get_requires_for_build_editable = get_requires_for_build_wheel
get_requires_for_build_sdist = get_requires_for_build_wheel


def __getattr__(name: str) -> Any:
    """Passes every other hook on to setuptools."""
    expose_installed_torch()
    return getattr(build_meta, name)
