"""Checks dependent launches with an allocator that acts as a hostile thread on the same stream.

Before each allocation of a call, the allocator launches a slow sum of the very memory that it is
about to hand out, and then frees that memory. Real allocators may do this, as they reuse memory in
stream order. A kernel that writes its scratch too early spoils the slow sum.
"""

import ctypes
import itertools

import jobs
import oracle
import torch

import torch_reduce as tr

ARENA_BYTES = 2**32
# One warp sums this tensor, in a kernel that lets its successor start at once. The values cancel,
# so the sum is undecided, and the warp reads the tensor again.
VICTIM = torch.ones(16384)
VICTIM[-2:] = torch.tensor([2.0**100, -(2.0**100)])


def slow_sum(values):
    with jobs.paths("segmented/strided/warp"):
        return tr.sum(values)


class Allocator:
    """A bump allocator, which hands out each byte only once."""

    def __init__(self):
        self.next = ctypes.c_void_p()
        self.victim = None  # VICTIM on the GPU while the allocator intrudes, and otherwise None
        self.sums = []
        self.callbacks = (
            ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(self.allocate),
            ctypes.CFUNCTYPE(None)(lambda: None),
        )
        pointers = (ctypes.cast(callback, ctypes.c_void_p).value for callback in self.callbacks)
        torch._C._cuda_changeCurrentAllocator(torch._C._cuda_customAllocator(*pointers))
        runtime = ctypes.CDLL(f"libcudart.so.{torch.version.cuda.split('.')[0]}")
        assert runtime.cudaMalloc(ctypes.byref(self.next), ctypes.c_size_t(ARENA_BYTES)) == 0
        self.end = self.next.value + ARENA_BYTES

    def allocate(self, size):
        if self.victim is None:
            start = self.next.value
            self.next.value += -(-size // 512) * 512
            return start if self.next.value <= self.end else None
        victim, self.victim = self.victim, None
        freed = torch.empty(size // 4 + len(victim), device="cuda")[: len(victim)]
        self.sums.append(slow_sum(freed.copy_(victim)))
        self.victim = victim
        return freed.data_ptr()


def calls():
    """Yields a function and its arguments for each route that has a dependent launch."""
    x, wide = torch.randn(200_000, 3), torch.randn(20_000, 40)
    few, many = torch.tensor([0, 5, 16_384, 200_000]), torch.tensor([*range(3000), 200_000])
    index = torch.randint(5000, (len(x),))
    # Rows with large gaps take two launches, where packed rows would take one with no scratch.
    yield lambda x: tr.mean(x[:, :3]), torch.randn(100_000, 12)
    yield lambda x: tr.mean(x[:, :3]), torch.randn(100_000, 12).double()
    yield tr.covariance, x
    yield lambda x, ptr: tr.group_covariance(x, ptr=ptr), x, many
    yield tr.normalize, x
    yield lambda x: tr.partial(x[:, :3]), torch.randn(100_000, 12)
    yield lambda x: tr.mean(x, skip_nonfinite=True), wide
    for ptr, reduce in itertools.product([few, many], ["sum", "max"]):
        yield lambda x, ptr, reduce=reduce: tr.segment(x, ptr, reduce), x, ptr
        yield lambda x, ptr, order, reduce=reduce: tr.segment(x, ptr, reduce, order), x, ptr, index
    yield lambda x, index: tr.scatter(x, index, 5), x, index % 5
    yield lambda x, index: tr.scatter(x, index, 5000), x, index
    yield lambda x, index: tr.scatter(x, index, 10**6), x, index
    yield lambda x, index: tr.scatter(x, index, 5000), wide, index[: len(wide)]
    yield lambda x, index: tr.scatter(x, index, 5000, "max"), x, index * (index % 2)


def main():
    allocator = Allocator()
    victim = VICTIM.cuda()
    slow_sum(victim.clone())
    for number, (function, *inputs) in enumerate(calls()):
        on_device = [tensor.cuda() for tensor in inputs]
        function(*on_device)  # Loading a kernel waits for the device.
        # Stalls the stream, so that every kernel is queued before any runs.
        torch.cuda._sleep(200_000_000)
        allocator.victim, allocator.sums = victim, []
        result = function(*on_device)
        allocator.victim = None
        sums = [total.item() for total in allocator.sums]
        assert len(sums) >= 2, f"call {number} took no scratch"
        assert sums == [len(VICTIM) - 2] * len(sums), f"call {number} spoiled a sum: {sums}"
        oracle.assert_same_bits(result, function(*inputs), f"call {number}")
    print("no sum was spoiled")


if __name__ == "__main__":
    main()
