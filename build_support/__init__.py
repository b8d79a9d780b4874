"""Builds torch_reduce's two libraries. docs/architecture.md describes the steps."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).resolve().parents[1]

# The build shares two modules with the package. Importing them normally would first run
# torch_reduce/__init__.py, which needs torch and the libraries. So an empty package stands in for
# that file while they are imported, and a later `import torch_reduce` still gets the real one.
if "torch_reduce" not in sys.modules:
    sys.modules["torch_reduce"] = ModuleType("torch_reduce")
    sys.modules["torch_reduce"].__path__ = [str(ROOT / "torch_reduce")]
    importlib.import_module("torch_reduce._binding.compiler")
    importlib.import_module("torch_reduce._binding.record")
    del sys.modules["torch_reduce"]
