"""These files were saved by a release. They must go on loading, so never regenerate them."""

import platform

import pytest
import torch
from oracle import assert_same_bits
from processes import FIXTURES

from torch_reduce import _aoti


def check(model):
    stored = torch.load(FIXTURES / "every_operator_results.pt", weights_only=True)
    assert_same_bits(model(stored["input"]), stored["results"])


@pytest.mark.skipif(not hasattr(torch.jit, "load"), reason="with this torch only C++ loads it")
def test_a_torchscript_model():
    check(torch.jit.load(FIXTURES / "every_operator.pt"))


@pytest.mark.skipif(torch.__version__ < "2.11", reason="torch opens no export of a later torch")
def test_an_exported_model():
    check(torch.export.load(FIXTURES / "every_operator.pt2").module())


@pytest.mark.skipif(
    not torch.__version__.startswith("2.11.") or platform.machine() != "x86_64",
    reason="it holds machine code for torch 2.11 on x86-64",
)
def test_an_aotinductor_package():
    """It calls each of the first twins, whatever arguments their operators have gained since."""
    stored = torch.load(FIXTURES / "every_twin_results.pt", weights_only=True)
    model = torch._inductor.aoti_load_package(str(FIXTURES / "every_twin.pt2"))
    assert_same_bits(model(*stored["inputs"]), stored["results"])


@pytest.mark.parametrize(("name", "twin"), _aoti._TWINS.items())
def test_new_packages_call_a_twin_with_every_argument(name, twin):
    def arguments(operator):
        return [each.name for each in getattr(torch.ops.reduce, operator).default._schema.arguments]

    assert arguments(twin) == arguments(name)


def test_every_operator_that_takes_a_type_has_a_twin():
    schemas = [each for each in torch._C._jit_get_all_schemas() if each.name.startswith("reduce::")]
    typed = {each.name.removeprefix("reduce::") for each in schemas if "ScalarType" in str(each)}
    assert "_spread" in typed
    # No graph holds a strict operator.
    assert {name for name in typed if not name.startswith("_strict_")} <= set(_aoti._TWINS)
