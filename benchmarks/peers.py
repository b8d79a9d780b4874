"""The other ways to get each result."""

import ctypes
import functools
import importlib.util
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.cpp_extension import CUDA_HOME

SOURCE = Path(__file__).with_name("peers.cu")


@functools.cache
def _kernels() -> ctypes.CDLL:
    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability())
    library = SOURCE.parents[1] / "build" / f"peers_{architecture}.so"
    if not library.exists() or library.stat().st_mtime < SOURCE.stat().st_mtime:
        library.parent.mkdir(exist_ok=True)
        flags = ["-O3", "-std=c++20", f"-arch={architecture}", "-shared", "-Xcompiler=-fPIC"]
        subprocess.run([f"{CUDA_HOME}/bin/nvcc", *flags, SOURCE, "-o", library], check=True)
    return ctypes.CDLL(str(library))


def kernel(name: str) -> Callable[[Tensor], Tensor]:
    """A function of `peers.cu`. Its items are the rows of its argument."""

    def run(x: Tensor) -> Tensor:
        scratch = torch.empty(2**18 + len(x) // 32, device=x.device)
        status = getattr(_kernels(), name)(
            ctypes.c_void_p(x.data_ptr()),
            ctypes.c_int64(len(x)),
            ctypes.c_void_p(scratch.data_ptr()),
            ctypes.c_void_p(torch.cuda.current_stream().cuda_stream),
        )
        if status != 0:
            raise RuntimeError(f"{name} failed with CUDA error {status}")
        return scratch

    return run


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled on first use, for that shape alone."""

    @functools.cache
    def optimised() -> Callable[..., Any]:
        torch.compiler.reset()
        return torch.compile(function, dynamic=False)

    return lambda *inputs: optimised()(*inputs)


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def pyg_mean(x: Tensor, index: Tensor, groups: int) -> Tensor:
    from torch_geometric.utils import scatter

    return scatter(x, index, dim=0, dim_size=groups, reduce="mean")


def index_add_mean(x: Tensor, index: Tensor, groups: int) -> Tensor:
    sums = x.new_zeros(groups, x.size(1)).index_add_(0, index, x)
    counts = x.new_zeros(groups).index_add_(0, index, x.new_ones(()).expand(len(x)))
    return sums / counts.clamp_min(1).unsqueeze(1)


def mean_of_each_slice() -> Callable[..., Tensor]:
    """The lengths are copied to the host once, outside the timing, where a loader has them."""
    lengths_of = functools.cache(lambda ptr: ptr.diff().tolist())

    def run(x: Tensor, ptr: Tensor, *_: Tensor) -> Tensor:
        return torch.stack([cloud.mean(0) for cloud in x.split(lengths_of(ptr))])

    return run


def unique_downsample(points: Tensor, size: float) -> Tensor:
    """Cells packed into one key, as PyG's `voxel_grid` does: far faster than `unique(dim=0)`."""
    cells = (points / size).floor().long()
    cells -= cells.amin(0)
    extent = cells.amax(0) + 1
    keys = (cells[:, 0] * extent[1] + cells[:, 1]) * extent[2] + cells[:, 2]
    voxels, inverse = keys.unique(return_inverse=True)
    return index_add_mean(points, inverse, len(voxels))


def open3d_downsample(size: float) -> Callable[[Tensor], Any]:
    """The conversion to Open3D's own cloud happens once, outside the timing."""

    @functools.lru_cache(maxsize=1)
    def converted(points: Tensor) -> Any:
        import open3d

        return open3d.geometry.PointCloud(open3d.utility.Vector3dVector(points.double().numpy()))

    return lambda points: converted(points).voxel_down_sample(size)
