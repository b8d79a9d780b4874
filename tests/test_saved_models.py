"""These files were saved by a release. They must go on loading, so never regenerate them."""

import pytest
import torch
from oracle import assert_same_bits
from processes import FIXTURES

import torch_reduce  # noqa: F401


def check(model):
    stored = torch.load(FIXTURES / "every_operator_results.pt", weights_only=True)
    assert_same_bits(model(stored["input"]), stored["results"])


@pytest.mark.skipif(not hasattr(torch.jit, "load"), reason="with this torch only C++ loads it")
def test_a_torchscript_model():
    check(torch.jit.load(FIXTURES / "every_operator.pt"))


def test_an_exported_model():
    check(torch.export.load(FIXTURES / "every_operator.pt2").module())
