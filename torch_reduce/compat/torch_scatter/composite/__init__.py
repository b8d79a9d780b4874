"""Functions made of several reductions. Half types go through float32."""

from torch_reduce.compat.torch_scatter.composite.logsumexp import scatter_logsumexp
from torch_reduce.compat.torch_scatter.composite.softmax import scatter_log_softmax, scatter_softmax
from torch_reduce.compat.torch_scatter.composite.std import scatter_std

__all__ = ["scatter_log_softmax", "scatter_logsumexp", "scatter_softmax", "scatter_std"]
