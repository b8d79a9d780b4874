"""setuptools' build backend, which also asks the installer for nvcc if the machine has none."""

from typing import Any

from setuptools import build_meta

from build_support.choice import nvcc_requirements
from build_support.machine import check_machine
from build_support.target import find_target


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    check_machine()
    return nvcc_requirements(find_target())


get_requires_for_build_editable = get_requires_for_build_wheel


def __getattr__(name: str) -> Any:
    """Passes every other hook on to setuptools."""
    return getattr(build_meta, name)
