"""Has setuptools put the libraries of build_support into a wheel."""

import contextlib
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))
from build_support import ROOT
from build_support.choice import choose
from build_support.libraries import announcement, build
from build_support.machine import check_machine
from build_support.target import find_target


class WithLibraries(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class BuildLibraries(build_ext):
    def run(self) -> None:
        check_machine()
        choice = choose(find_target())
        print(announcement(choice), file=sys.stderr)
        if not sys.stderr.isatty():
            # Installers hide a build's output, and their user would wait without knowing for what.
            with contextlib.suppress(OSError), open("/dev/tty", "w") as terminal:
                print(f"\n{announcement(choice)}", file=terminal)
        folder = ROOT if self.inplace else Path(self.build_lib)
        build(choice, folder / "torch_reduce", with_test_hooks=bool(self.inplace))


class WheelForAnyPython(bdist_wheel):
    """The libraries link no Python, so one wheel serves every version, even free-threaded."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    distclass=WithLibraries,
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": WheelForAnyPython},
)
