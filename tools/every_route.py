"""Takes every CUDA path on small inputs, for compute-sanitizer."""

import hostile
import jobs
import numpy as np
import oracle
import random_cases
import torch
from awkward_clouds import awkward_cloud

import torch_reduce as tr


def agree(function, *inputs):
    oracle.assert_same_bits(function(*(t.cuda() for t in inputs)), function(*inputs))


def trained(function):
    """Wraps `function` so that it also returns the gradient of its first input."""

    def step(x, *others):
        x = x.detach().requires_grad_()
        result = function(x, *others)
        return result, *torch.autograd.grad(result, x, result.detach())

    return step


def run_training(rng):
    """Trains on groups of every length. Rows of whole 16-byte vectors have separate kernels."""
    sizes = torch.tensor([*[1] * 300, 0, 70, 500, 2000])
    ptr, index = torch.cat([sizes[:1], sizes]).cumsum(0), torch.arange(304).repeat_interleave(sizes)
    for columns, dtype in [(8, torch.float32), (72, torch.float16), (3, torch.float32)]:
        x = hostile.values(rng, "whole", (len(index) + 3, columns), dtype)
        order = torch.randint(len(x), (len(index),))
        for reduce in ("mean", "max"):
            agree(trained(lambda x, ptr, r=reduce: tr.segment(x, ptr, r)), x, ptr)
            scatter = trained(lambda x, i, o, r=reduce: tr.scatter(x, i, 304, r, order=o))
            agree(scatter, x, index, order)
            agree(scatter, x, index - 1, order.masked_fill(index == 0, -1))
        agree(trained(tr.gather), x, order - 1)


def run_atomic_scatters(rng):
    """Takes each layout of the table. Cancelling float64 data needs several exact batches."""
    index = torch.arange(3000) % 500 - 1
    for entries, groups in [
        (index, 500),
        (index % 2, 2),
        (index.clamp_max(9), 999),
        (index, 10**4),
    ]:
        cancelling = torch.tensor([2.0**100, 1, 2.0**-100, -1, -(2.0**100), 0], dtype=torch.float64)
        x = cancelling.repeat_interleave(500)[:, None].repeat(1, 3)
        for values in (x, hostile.values(rng, "normal", (3000, 3), torch.int64)):
            for reduce in ("sum", "max"):
                with jobs.paths("atomic scatter") as taken:
                    agree(
                        lambda x, i, n=groups, r=reduce: tr.scatter(x, i, n, r, 1), values, entries
                    )
                assert taken == {"atomic scatter"}


def run_neighborhoods():
    """Takes each size of list in both types of distance, and normals in several chunks."""
    for kind, dtype in [("lattice", torch.float32), ("holes", torch.float64)]:
        points, batch = awkward_cloud(kind, 1100, dtype), torch.randint(-1, 3, (1100,))
        for k in (5, 40, 100):
            agree(lambda x, k=k: tr.neighbors(x, k), points)
            agree(
                lambda x, b, k=k: tr.neighbors(x, k, x[:99] * 1e7, None, b, b[:99] + 1),
                points,
                batch,
            )
        agree(trained(lambda x: tr.normals(x, 6).normals), points)
    agree(lambda x: tr.normals(x, 128, 0.05, viewpoint=x[0]), awkward_cloud("uniform", 8300))


def accumulated(points, features):
    accumulator = tr.VoxelAccumulator(0.5)
    for chunk in zip(points.split(900), features.split(900), strict=True):
        accumulator.update(*chunk)
    accumulator.merge(accumulator)
    return accumulator.result()


def run_calls():
    for name in random_cases.CASES:
        for seed in range(8):
            random_cases.check(name, seed, 30_000, ["cuda"])
    rng = np.random.default_rng(0)
    run_training(rng)
    # Short, medium and long groups side by side: few of them, and many.
    for sizes in ([0, 5, 9000, 300, 11_000], [*[2] * 400, 500, 0, 9000, 1500]):
        ptr = torch.tensor([3, *sizes]).cumsum(0)
        for kind, dtype in [
            ("normal", torch.float16),
            ("cancelling", torch.float32),
            ("special", torch.float64),
        ]:
            x = hostile.values(rng, kind, (int(ptr[-1]) + 2, 3), dtype)
            order = torch.randperm(len(x))
            agree(lambda x: (tr.sum(x[1:]), tr.mean(x[1:]), *tr.bounds(x), *tr.covariance(x)), x)
            agree(lambda x, keep: tr.mean(x, mask=keep, weights=x[:, 0]), x, order % 3 > 0)
            agree(
                lambda x, ptr, order: (tr.segment(x, ptr), tr.segment(x, ptr, "max", order)),
                x,
                ptr,
                order,
            )
            agree(lambda x, index: tr.scatter(x, index, 5), x, order % 6 - 1)
            agree(trained(lambda x: tr.normalize(x).points), x)
            agree(
                trained(lambda x, p, o: tr.group_covariance(x, ptr=p, order=o).cov), x, ptr, order
            )
            weighted = trained(lambda x, w: tr.covariance(x, weights=w).cov)
            agree(weighted, x, torch.rand(len(x), dtype=dtype))
            agree(accumulated, torch.randn(3000, 3), x[:3000])
    for kind in ("normal", "wide"):
        x = hostile.values(rng, kind, (2**17, 3), torch.float32)
        agree(lambda x, index: tr.scatter(x, index, 999), x, torch.randint(-1, 999, (len(x),)))
    run_atomic_scatters(rng)
    run_neighborhoods()
    # Rows that a whole block shares.
    for kind, dtype in [("normal", torch.float32), ("special", torch.float64)]:
        x = hostile.values(rng, kind, (3, 9001), dtype)
        agree(trained(lambda x: tr.normalize(x).points), x)
        agree(trained(lambda w, x: tr.mean(x, weights=w)), torch.rand(3, dtype=dtype), x)
    agree(
        lambda x: tr.mean(x, skip_nonfinite=True),
        hostile.values(rng, "special", (300, 40), torch.float32),
    )
    for kind in ("normal", "cancelling"):
        x = hostile.values(rng, kind, (2, 40_001, 3), torch.float32)
        agree(lambda x, lengths: (tr.sum(x), tr.mean(x, lengths)), x, torch.tensor([0, 40_001]))
        agree(lambda x: (tr.center(x), tr.center(x.view(-1, 2)[:1700].view(2, -1, 17))), x)
    # Undecided outputs, with each N-d loader and in each scope.
    for dtype in (torch.float16, torch.float32, torch.float64):
        for layers, rows in [(2, 8), (999, 7), (5, 8000)]:
            x = hostile.values(rng, "cancelling", (layers * rows, 8), dtype)
            x = x.view(layers, rows, 2, 4).transpose(1, 2).contiguous()
            for columns in (1, 2, 4):
                agree(lambda x: tr.sum(x, dim=(0, 2)), x[..., :columns].contiguous())
    # Thread groups that a block interleaves.
    x = torch.stack([hostile.values(rng, "cancelling", (30, 500), torch.float32)] * 9)
    agree(lambda x, w: (tr.mean(x, weights=w), tr.mean(x, mask=w > 0)), x, torch.ones(9, 30))
    agree(tr.mean, torch.randn(64, 16, 1024))
    agree(tr.mean, torch.ones(2, 5, 0), torch.tensor([1, 5]))
    agree(
        lambda x: (tr.sum(x), tr.sum(x[:9])), hostile.values(rng, "normal", (30_000,), torch.bool)
    )


def run_small_calls(x, ptr, index, is_nd):
    agree(lambda x: (tr.mean(x[1:]), tr.mean(x, skip_nonfinite=True)), x)
    agree(lambda x: tr.sum(x.flatten()[3:].view(3, -1), dim=1), x)
    if is_nd:
        return
    agree(lambda x, ptr, i: (tr.segment(x, ptr), tr.scatter(x, i, 3)), x, ptr, index)
    agree(lambda x, ptr: tr.segment(x, ptr, "max"), x, ptr)
    agree(lambda x, ptr: tr.segment(x, ptr, "sum", weights=x[:, 0]), x, ptr)
    agree(lambda x, index: tr.scatter(x[:, :4], index, 3), x, index)
    agree(trained(lambda x, index: tr.scatter(x[:, 1:], index, 3, "min")), x, index)
    # Each thread takes three columns, which do not divide the row of eight. The last row is at the
    # end of the tensor, so a read past the row is out of bounds.
    agree(lambda x: tr.mean(x.repeat(6, 1), weights=x[:, 0].repeat(6)), x)
    agree(lambda x: tr.voxelize(x[:, :3].clamp(-9, 9), 0.1), x)
    agree(lambda x, i: tr.scatter(x > 0, i, 3, "mode"), x, index)
    agree(lambda x: (tr.center(x), *tr.normalize(x.view(8, -1, 3))), x)
    agree(lambda x, ptr: tr.group_covariance(x[:, :3], ptr=ptr), x, ptr)
    agree(lambda x: tr.covariance(x[:, :3]), x)
    agree(lambda x, index: tr.scatter(x, index, 3001), x, torch.randperm(3000) - 1)


def main():
    with jobs.paths() as met:
        run_calls()
    # Each path is also forced on input far smaller than it is meant for. Cancelling data takes both
    # the first pass and the exact one.
    rng = np.random.default_rng(1)
    ptr, index = torch.tensor([1, 1, 9, 2999]), torch.randint(-1, 3, (3000,))
    paths = set(jobs.paths_of_this_card())
    for path in sorted(paths - {"check lists"}):
        for kind, speed in [("normal", "slow"), ("cancelling", "fast")]:
            x = hostile.values(rng, kind, (3000, 8), torch.float32)
            with jobs.paths(path) as taken, jobs.float64_speed(speed):
                run_small_calls(x, ptr, index, is_nd="/nd " in path)
            assert path in taken, f"{path} was forced but not taken"
            met |= taken
    # No operator asks for the states of segments or of an index, so these run as bare jobs.
    for layout, entries in [("index", index), ("segments", ptr)]:
        options = {"gather": torch.randperm(3000), "weights": x[:, 0], "results": ("states",)}
        job = jobs.Job(x, layout, 3, entries, **options)
        oracle.assert_same_bits(job.run("cuda"), job.run("cpu"))
    assert met == paths, f"not taken, or not known: {paths ^ met}"
    print("all results agree, on every path")


if __name__ == "__main__":
    main()
