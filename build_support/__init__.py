"""Builds torch_reduce's two libraries. docs/architecture.md describes the steps."""

import sys
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).resolve().parents[1]

# The build shares torch_reduce._binding with the installed package. Importing that normally would
# first run torch_reduce/__init__.py, which needs torch and the libraries, so an empty package
# stands in for that file.
_package = ModuleType("torch_reduce")
_package.__path__ = [str(ROOT / "torch_reduce")]
sys.modules.setdefault("torch_reduce", _package)
