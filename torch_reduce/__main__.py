"""`python -m torch_reduce`: a demonstration, and the text to paste into a bug report.

Like any import, it first compiles the binding if this torch needs one.
"""

import argparse
import platform
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

import torch_reduce
from torch_reduce._library import REBUILD, RECORD, TORCH, WHY_NO_CUDA

# All coordinates lie on this grid, so integer arithmetic gives the exact sums without the library.
STEPS_PER_METRE = 64


def describe() -> list[str]:
    """Prints the set-up, and returns the devices that the build can use."""
    kernels = f"CUDA {RECORD.cuda} for {RECORD.architectures}"
    if WHY_NO_CUDA:
        kernels = f"CPU only, as {WHY_NO_CUDA}"
    print(f"torch_reduce {torch_reduce.__version__}: {kernels}")
    print(f"binding: {torch_reduce.library_path()}")
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(f"cpu: {torch.ops.reduce._instruction_set()}, {torch.get_num_threads()} threads")
    if not torch.cuda.is_available():
        print("cuda: no device")
        return ["cpu"]
    major, minor = torch.cuda.get_device_capability()
    print(f"cuda: {torch.cuda.get_device_name()}, sm_{major}{minor}")
    if WHY_NO_CUDA and TORCH.cuda:
        print(REBUILD)
    return ["cpu"] if WHY_NO_CUDA else ["cpu", "cuda"]


def utm_cloud(points: int) -> Tensor:
    """A square kilometre in UTM coordinates, as float32."""
    corner = torch.tensor([512_000, 5_403_000, 300]) * STEPS_PER_METRE
    generator = torch.Generator().manual_seed(0)
    steps = torch.randint(1000 * STEPS_PER_METRE, (points, 3), generator=generator) + corner
    return steps.float() / STEPS_PER_METRE


def microseconds(function: Callable[[Tensor], Tensor], cloud: Tensor) -> float:
    times = []
    for _ in range(15):
        start = time.perf_counter()
        function(cloud)
        if cloud.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_reduce", description=__doc__)
    parser.add_argument("--points", type=int, default=5_000_000, help="size of the cloud")
    points = parser.parse_args().points
    if points < 1:
        parser.error(f"--points must be positive, but is {points}")
    devices = describe()
    cloud = utm_cloud(points)
    sums = (cloud * STEPS_PER_METRE).long().sum(0).double() / STEPS_PER_METRE
    rows: list[tuple[str, Callable[[Tensor], Tensor], Tensor]] = [
        ("reduce.mean", torch.ops.reduce.mean, sums / points),
        ("torch.mean", lambda x: x.mean(0), sums / points),
        ("reduce.sum", torch.ops.reduce.sum, sums.sum()),
        ("torch.sum", torch.sum, sums.sum()),
    ]
    print(f"\n{points:,} x 3 float32 points. An error of at most 0.5 ulp is correctly rounded.")
    print(f"{'':18}{'wall time':>12}{'error':>11}  result")
    for device in devices:
        data = cloud.to(device)
        for name, function, truth in rows:
            result = function(data).cpu()
            ulps = (result - truth).abs() / 2 ** (truth.log2().floor() - 23)
            print(
                f"{device:5}{name:13}{microseconds(function, data):9.0f} us"
                f"{ulps.max():7.2f} ulp  {result.tolist()}"
            )


if __name__ == "__main__":
    main()
