"""The fixtures, options and ordering that all tests share."""

import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from random_cases import DEVICES

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_report_header():
    return f"torch {torch.__version__}, devices: {', '.join(DEVICES)}"


def pytest_addoption(parser):
    parser.addoption("--install", action="store_true", help="also build and install packages")


def pytest_collection_modifyitems(items):
    """Puts the slow tests first, so that no worker is still running one when the rest are done."""
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)
    items.sort(key=lambda item: item.path.name != "test_install.py")


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=["cuda"])  # The parameter lets `-k cuda` find these tests too.
def cuda():
    if "cuda" not in DEVICES:
        pytest.skip("needs a CUDA device and a build with CUDA")
    return "cuda"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def threads():
    """A function that sets torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def data():
    """The folder of real clouds, which is not part of the repository."""
    folder = os.environ.get("TORCH_REDUCE_DATA")
    if not folder:
        pytest.skip("set TORCH_REDUCE_DATA to the folder of real clouds")
    return Path(folder).resolve()


@pytest.fixture(
    params=[
        "isprs_samp12_utm_f32",
        "autzen_trim_ft",
        "lone_star_utm",
        "kinect_milk_nan",
        "small_gicp_lidar",
    ]
)
def cloud_name(request):
    """The name of each real cloud in the `data` folder."""
    return request.param
