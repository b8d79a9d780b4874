"""setuptools' build backend, made to build against the torch that the user already has.

pip builds in an isolated environment. Listing torch as a build requirement would fetch the
newest one there, and the result would not load with the user's, or would replace it.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from setuptools import build_meta

Settings = dict[str, Any] | None

FIND_TORCH = "import importlib.util as u; s = u.find_spec('torch'); print(s.origin if s else '')"


def target_interpreters() -> list[str]:
    """pip builds with the target's interpreter; uv and `build` use a temporary one."""
    interpreters = [sys.executable]
    is_pip = "pip-build-env" in os.environ.get("PYTHONPATH", "")
    if not is_pip:
        for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
            if os.environ.get(variable):
                interpreters.append(str(Path(os.environ[variable], "bin", "python")))
    return [interpreter for interpreter in interpreters if Path(interpreter).exists()]


def expose_installed_torch() -> bool:
    """Makes the target environment's torch importable, and says whether there is one."""
    if importlib.util.find_spec("torch"):
        return True
    # These two variables are all that isolates a pip build.
    outside = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    for interpreter in target_interpreters():
        command = [interpreter, "-c", FIND_TORCH]
        origin = subprocess.run(command, env=outside, capture_output=True, text=True).stdout.strip()
        if origin.endswith("__init__.py"):
            sys.path.append(str(Path(origin).parents[1]))
            return True
    return False


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return [] if expose_installed_torch() else ["torch>=2.11"]


get_requires_for_build_editable = get_requires_for_build_wheel
get_requires_for_build_sdist = get_requires_for_build_wheel


def __getattr__(name: str) -> Any:
    """Every other hook is setuptools' own."""
    expose_installed_torch()
    return getattr(build_meta, name)
