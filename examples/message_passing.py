"""Trains a message-passing model on energies and forces twice, and compares the weights.

python examples/message_passing.py

Forces are the gradient of the energy, so training on them differentiates every gather and sum
twice. With `index_select` and `index_add_`, a GPU adds in another order on each run. Here each
such sum is exact, and torch's deterministic mode stays off.
"""

import argparse
import sys
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

import torch_reduce as tr

MOLECULES, ATOMS, ELEMENTS = 16, 8, 3
GAUSSIANS, WIDTH, STEPS = 12, 16, 60


class Batch(NamedTuple):
    positions: Tensor
    elements: Tensor
    molecule: Tensor  # of each atom
    source: Tensor  # of each edge
    target: Tensor

    def distances(self) -> Tensor:
        vectors = tr.gather(self.positions, self.source) - tr.gather(self.positions, self.target)
        return vectors.norm(dim=1)


def make_batch(device: str) -> Batch:
    """Random molecules, with an edge from each atom to each other one of its molecule."""
    atoms = torch.arange(MOLECULES * ATOMS)
    molecule = atoms // ATOMS
    source, target = ((molecule[:, None] == molecule) & (atoms[:, None] != atoms)).nonzero().T
    positions, elements = 2 * torch.rand(len(atoms), 3), torch.randint(ELEMENTS, atoms.shape)
    batch = Batch(*(part.to(device) for part in (positions, elements, molecule, source, target)))
    batch.positions.requires_grad_()
    return batch


def true_energies(batch: Batch) -> Tensor:
    """The potential to learn: atoms repel, the heavier ones more strongly."""
    charges = 1 + batch.elements / ELEMENTS
    decay = (-batch.distances().square()).exp()
    felt = tr.scatter(charges, batch.target, len(charges), "sum", order=batch.source, weights=decay)
    return tr.scatter(felt, batch.molecule, MOLECULES, "sum", weights=charges) / ATOMS


def forces_of(energies: Tensor, batch: Batch) -> Tensor:
    return -torch.autograd.grad(energies.sum(), batch.positions, create_graph=True)[0]


class Interaction(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.filter = nn.Linear(GAUSSIANS, WIDTH)
        self.update = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x: Tensor, basis: Tensor, batch: Batch) -> Tensor:
        # One call gathers, weights and sums the messages, and never stores them.
        received = tr.scatter(
            x, batch.target, len(x), "sum", order=batch.source, weights=self.filter(basis)
        )
        return x + self.update(received / ATOMS)


class Potential(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.randn(ELEMENTS, WIDTH))
        self.interactions = nn.ModuleList([Interaction(), Interaction()])
        self.readout = nn.Linear(WIDTH, 1)

    def forward(self, batch: Batch) -> Tensor:
        centers = torch.linspace(0, 3, GAUSSIANS, device=batch.positions.device)
        basis = (-4 * (batch.distances()[:, None] - centers).square()).exp()
        x = tr.gather(self.embedding, batch.elements)
        for interaction in self.interactions:
            x = interaction(x, basis, batch)
        return tr.scatter(self.readout(x).squeeze(1), batch.molecule, MOLECULES, "sum")


def train(device: str) -> Tensor:
    """Returns all the weights, as one vector."""
    torch.manual_seed(0)
    model = Potential().to(device)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    errors = []
    for _ in range(STEPS):
        batch = make_batch(device)
        energies, expected = model(batch), true_energies(batch)
        force_error = mse_loss(forces_of(energies, batch), forces_of(expected, batch).detach())
        optimiser.zero_grad()
        (force_error + 0.01 * mse_loss(energies, expected.detach())).backward()
        optimiser.step()
        errors.append(force_error.item())
    print(f"mean squared force error from {errors[0]:.5f} to {errors[-1]:.5f}")
    return nn.utils.parameters_to_vector(model.parameters())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    # Autograd's thread for a GPU numbers its nodes separately from the main thread. In a double
    # backward, the order in which torch adds a tensor's gradients would then depend on what the
    # process did before.
    with torch.autograd.set_multithreading_enabled(False):
        first, second = train(device), train(device)
    if not torch.equal(first, second):
        sys.exit(f"{(first != second).sum()} of {len(first)} weights differ")
    print(f"all {len(first)} weights are equal")


if __name__ == "__main__":
    main()
