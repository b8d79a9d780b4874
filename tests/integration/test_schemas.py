"""Saved models call operators by their schemas, so tests/fixtures/schemas.txt pins them all.

A line there may only gain arguments at its end, with defaults. The line of a shim never changes.
"""

import pytest
import torch
from processes import FIXTURES

from torch_reduce._transforms.aoti import SHIMS

# No graph holds these operators, so they may change freely.
EAGER_ONLY = (
    *("_strict_", "_check_voxelize", "_instruction_set", "_newest_shims"),
    *("_joined", "_find_cells", "_enter_cells", "_mark_words", "_add_chunk", "_add_sums"),
    *("_carried_words", "_voxel_means"),
)
SCHEMAS = {
    name: schema
    for schema in torch._C._jit_get_all_schemas()
    if schema.name.startswith("reduce::")
    and not (name := schema.name.removeprefix("reduce::")).startswith(EAGER_ONLY)
}


def test_every_schema_that_a_graph_can_hold_is_pinned():
    pinned = (FIXTURES / "schemas.txt").read_text().splitlines()
    assert {str(schema).removeprefix("reduce::") for schema in SCHEMAS.values()} == set(pinned)


@pytest.mark.parametrize(("name", "shim"), sorted(SHIMS.items()))
def test_new_packages_call_a_shim_with_every_argument(name, shim):
    assert [a.name for a in SCHEMAS[shim].arguments] == [a.name for a in SCHEMAS[name].arguments]


def test_every_operator_that_takes_a_dtype_has_a_shim():
    typed = {name for name, schema in SCHEMAS.items() if "ScalarType" in str(schema)}
    assert "_spread" in typed
    assert typed <= set(SHIMS)
