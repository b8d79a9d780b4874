"""Small PyG layers and graphs. Without PyG, importing this skips the test file."""

from typing import Optional

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

pyg = pytest.importorskip("torch_geometric")
nn, utils = pyg.nn, pyg.utils
MessagePassing = nn.MessagePassing

IGNORE_ADVICE = pytest.mark.filterwarnings("ignore:.*(can be accelerated|Sparse)")
MaybeInt = Optional[int]  # noqa: UP045 - PyG cannot read a `|`.
NODES = 12
ALL = {"gather", "scatter", "group_softmax"}


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "reduce":
            self.names.add({"_extremes": "scatter"}.get(operator._opname, operator._opname))
        return operator(*args, **(kwargs or {}))


def operators_run_by(function, *args):
    """The names of our operators that a call runs."""
    with Operators() as operators:
        function(*args)
    return operators.names


def graph(device="cpu", nodes=NODES, edges=80):
    return torch.randn(nodes, 4).to(device), torch.randint(nodes, (2, edges)).to(device)


def result_and_gradient(layer, x, edges):
    x = x.detach().requires_grad_()
    out = layer(x, edges)
    incoming = torch.linspace(-1, 2, out.numel(), device=x.device).view_as(out)
    return out, *torch.autograd.grad(out, x, incoming)


class Attention(MessagePassing):
    """Gathers source and target nodes, and has an edge update and a softmax, but no torch sum."""

    def __init__(self, node_dim=-2, aggr="sum"):
        super().__init__(aggr, node_dim=node_dim)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        # edge_updater_type: (x: Tensor)
        alpha = self.edge_updater(edge_index, x=x)
        # propagate_type: (x: Tensor, alpha: Tensor)
        return self.propagate(edge_index, x=x, alpha=alpha)

    def edge_update(self, x_i: Tensor, x_j: Tensor, index: Tensor, size_i: MaybeInt) -> Tensor:
        return utils.softmax(x_i * x_j, index, None, size_i, self.node_dim)

    def message(self, x_j: Tensor, alpha: Tensor) -> Tensor:
        return alpha * x_j


class Neighbours(MessagePassing):
    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.propagate(edge_index, x=x)


class Interpreted(Neighbours):
    """PyG generates no code for a layer that overrides `propagate`."""

    def propagate(self, edge_index, **kwargs):
        return MessagePassing.propagate(self, edge_index, **kwargs)
