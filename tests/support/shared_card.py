"""Runs the operators on a GPU that they do not have to themselves, set up through the CUDA driver.

Each check runs in a separate process, since a check that fails may never return.
"""

import ctypes
import faulthandler
import sys

import torch
from oracle import assert_same_bits

import torch_reduce as tr

# One warp that keeps its multiprocessor until the host sets a flag, as NCCL waits for a peer.
WAITING_KERNEL = b""".version 8.0
.target sm_70
.address_size 64
.visible .entry wait_for_flag(.param .u64 flag) {
  .reg .u64 address;
  .reg .u32 value;
  .reg .pred is_clear;
  ld.param.u64 address, [flag];
  st.volatile.u32 [address + 4], 1;
again:
  ld.volatile.u32 value, [address];
  setp.eq.u32 is_clear, value, 0;
  @is_clear bra again;
  ret;
}
"""
MAX_DYNAMIC_SHARED_BYTES, SM_RESOURCE, DEFAULT_STREAM, NON_BLOCKING = 8, 1, 1, 1

# The calls that launch clusters or have several phases. All but the last can be captured in a CUDA
# graph.
CALLS = [
    lambda x, index: tr.mean(x[:4096, :3]),
    lambda x, index: tr.scatter(x, index, 50_000, "sum"),
    lambda x, index: tr.scatter(x[:, :3], index, 50_000, "sum"),
    lambda x, index: tr.scatter(x, index, 50_000, order=index, weights=x[:, 0]),
    lambda x, index: tr.normals(x[:20_000, :3]),
    lambda x, index: tr.voxelize(x[:250_000, :3], 0.1),
]


def driver(name, *arguments):
    status = getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)
    assert status == 0, f"{name} gave CUresult {status}"


def made_by(name, *arguments):
    handle = ctypes.c_void_p()
    driver(name, ctypes.byref(handle), *arguments)
    return handle


def stream_with(multiprocessors, without_clusters):
    """A stream of a green context, which may use only so many of the card's multiprocessors."""
    whole, part, rest = (ctypes.create_string_buffer(1024) for _ in range(3))
    driver("cuDeviceGetDevResource", 0, whole, SM_RESOURCE)
    one = ctypes.byref(ctypes.c_uint(1))
    driver("cuDevSmResourceSplitByCount", part, one, whole, rest, without_clusters, multiprocessors)
    description = made_by("cuDevResourceGenerateDesc", part, 1)
    context = made_by("cuGreenCtxCreate", description, 0, DEFAULT_STREAM)
    stream = made_by("cuGreenCtxStreamCreate", context, NON_BLOCKING, 0)
    return torch.cuda.ExternalStream(stream.value)


def on_parts_of_the_card(inputs, expected):
    for multiprocessors, without_clusters in [(2, 1), (16, 1), (16, 0)]:
        stream = stream_with(multiprocessors, without_clusters)
        with torch.cuda.stream(stream):
            assert_same_bits([call(*inputs) for call in CALLS], expected)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream):
                results = [call(*inputs) for call in CALLS[:-1]]
            for _ in range(2):
                graph.replay()
                assert_same_bits(results, expected[:-1])


def beside_a_waiting_kernel(inputs, expected):
    kernel = made_by(
        "cuModuleGetFunction", made_by("cuModuleLoadData", WAITING_KERNEL), b"wait_for_flag"
    )
    room = torch.cuda.get_device_properties().shared_memory_per_block_optin
    driver("cuFuncSetAttribute", kernel, MAX_DYNAMIC_SHARED_BYTES, room)
    flags = torch.zeros(2, dtype=torch.int32).pin_memory()
    address = ctypes.c_void_p(flags.data_ptr())
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(address))
    side, ours = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(ours):
        # Loading a kernel or allocating for the first time may wait for the whole card.
        for _ in range(2):
            results = [call(*inputs) for call in CALLS]
        del results
        ours.synchronize()
        stream = ctypes.c_void_p(side.cuda_stream)
        driver("cuLaunchKernel", kernel, 1, 1, 1, 32, 1, 1, room, stream, parameters, None)
        while not flags[1]:
            pass
        results = [call(*inputs) for call in CALLS]
        ours.synchronize()
    assert not side.query(), "the other kernel did not wait"
    flags[0] = 1
    assert_same_bits(results, expected)


if __name__ == "__main__":
    faulthandler.dump_traceback_later(120, exit=True)
    torch.manual_seed(0)
    on_host = torch.randn(600_000, 16), torch.randint(50_000, (600_000,))
    on_card = [tensor.cuda() for tensor in on_host]
    torch.cuda.synchronize()
    globals()[sys.argv[1]](on_card, [call(*on_host) for call in CALLS])
    print("every call returned the CPU's bits")
