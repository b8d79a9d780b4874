"""Models that a release saved must go on loading, so never regenerate their fixtures."""

import platform

import pytest
import torch
from oracle import assert_same_bits
from processes import FIXTURES

import torch_reduce  # noqa: F401


def stored_in(name):
    return torch.load(FIXTURES / f"{name}_results.pt", weights_only=True)


def check_first_release(model):
    stored = stored_in("every_operator")
    assert_same_bits(model(stored["input"]), stored["results"])


def check_grouped(model, key="results"):
    stored = stored_in("grouped")
    assert_same_bits(model(*stored["inputs"]), stored[key])


@pytest.mark.skipif(not hasattr(torch.jit, "load"), reason="with this torch only C++ loads it")
def test_torchscript_models():
    check_first_release(torch.jit.load(FIXTURES / "every_operator.pt"))
    check_grouped(torch.jit.load(FIXTURES / "grouped_operators.pt"))


@pytest.mark.skipif(torch.__version__ < "2.11", reason="torch opens no export of a later torch")
def test_exported_models():
    """The last model takes gradients, and so calls the private operators of derivatives."""
    check_first_release(torch.export.load(FIXTURES / "every_operator.pt2").module())
    check_grouped(torch.export.load(FIXTURES / "grouped_operators.pt2").module())
    check_grouped(torch.export.load(FIXTURES / "forces.pt2").module(), "forces")


@pytest.mark.skipif(
    not torch.__version__.startswith("2.11.") or platform.machine() != "x86_64",
    reason="they hold machine code for torch 2.11 on x86-64",
)
def test_aotinductor_packages():
    """Old packages call the shims they were built with, even after operators gain arguments."""
    stored = stored_in("every_twin")
    model = torch._inductor.aoti_load_package(str(FIXTURES / "every_twin.pt2"))
    assert_same_bits(model(*stored["inputs"]), stored["results"])
    check_grouped(torch._inductor.aoti_load_package(str(FIXTURES / "forces_package.pt2")), "forces")
