"""The fixture that all tests of the LAS examples share."""

import pytest


@pytest.fixture
def output(tmp_path):
    """An output file that exists already."""
    from las_runs import OLDER  # Without laspy this import skips, which a conftest must not do.

    (tmp_path / "out.laz").write_bytes(OLDER)
    return tmp_path / "out.laz"
