"""These files were saved by a release. They must go on loading, so never regenerate them."""

import platform

import pytest
import torch
from oracle import assert_same_bits
from processes import FIXTURES

from torch_reduce import _aoti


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
    """The last takes gradients, and so calls the private operators of derivatives."""
    check_first_release(torch.export.load(FIXTURES / "every_operator.pt2").module())
    check_grouped(torch.export.load(FIXTURES / "grouped_operators.pt2").module())
    check_grouped(torch.export.load(FIXTURES / "forces.pt2").module(), "forces")


@pytest.mark.skipif(
    not torch.__version__.startswith("2.11.") or platform.machine() != "x86_64",
    reason="they hold machine code for torch 2.11 on x86-64",
)
def test_aotinductor_packages():
    """They call the twins of their day, whatever arguments the operators have gained since."""
    stored = stored_in("every_twin")
    model = torch._inductor.aoti_load_package(str(FIXTURES / "every_twin.pt2"))
    assert_same_bits(model(*stored["inputs"]), stored["results"])
    check_grouped(torch._inductor.aoti_load_package(str(FIXTURES / "forces_package.pt2")), "forces")


@pytest.mark.parametrize(("name", "twin"), _aoti._TWINS.items())
def test_new_packages_call_a_twin_with_every_argument(name, twin):
    def arguments(operator):
        return [each.name for each in getattr(torch.ops.reduce, operator).default._schema.arguments]

    assert arguments(twin) == arguments(name)


def test_every_operator_that_takes_a_type_has_a_twin():
    schemas = [each for each in torch._C._jit_get_all_schemas() if each.name.startswith("reduce::")]
    typed = {each.name.removeprefix("reduce::") for each in schemas if "ScalarType" in str(each)}
    assert "_spread" in typed
    # No graph holds a strict operator, or one of a VoxelAccumulator.
    in_graphs = {name for name in typed if not name.startswith(("_strict_", "_voxel_"))}
    assert in_graphs <= set(_aoti._TWINS)
