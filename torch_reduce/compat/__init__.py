"""Lets code written for other libraries run on torch_reduce. Importing this patches nothing."""

from torch_reduce.compat import torch_scatter
from torch_reduce.compat._install import install
from torch_reduce.compat._pyg.patch import patch_pyg

__all__ = ["install", "patch_pyg", "torch_scatter"]
