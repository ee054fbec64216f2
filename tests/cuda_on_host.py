"""A CuPy made of host memory, on which the codecs' CUDA kernels really run.

They are compiled as C++. Each thread of a block is a coroutine that runs until a barrier. Its
NCCL goes by MPI, and insists, as the real one does, that both ends name the same length.
"""

import contextlib
import ctypes
import functools
import subprocess
import sys
import types

import numpy
import pytest

from chainer_ub.codecs.cuda import launch

_RUNTIME = r"""
#include <cmath>
#include <cstring>
#include <ucontext.h>
#define __device__
#define __global__
#define __shared__ static
static struct { unsigned x; } threadIdx, blockIdx, gridDim;
static ucontext_t scheduler, fibers[1024];
static int waiting;
static void __syncthreads() { waiting++; swapcontext(&fibers[threadIdx.x], &scheduler); }
template <class T> T __shfl_xor_sync(unsigned, T value, int lane) {
    static T slots[1024];
    slots[threadIdx.x] = value;
    __syncthreads();
    value = slots[threadIdx.x ^ lane];
    __syncthreads();
    return value;
}
static void **arguments;
template <class... A> void call(void (*kernel)(A...)) {
    struct InOrder { InOrder(void (*kernel)(A...), A... a) { kernel(a...); } };
    int at = 0;
    InOrder{kernel, *(A *)arguments[at++]...};
}
// Returns 1 if some threads of a block ended while others were at a barrier.
static int run(void (*body)(), int blocks, int threads, void **given) {
    static char stacks[1024][1 << 15];
    arguments = given, gridDim.x = blocks;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        for (int t = 0; t < threads; t++) {
            getcontext(&fibers[t]);
            fibers[t].uc_stack = {stacks[t], 0, sizeof stacks[t]}, fibers[t].uc_link = &scheduler;
            makecontext(&fibers[t], body, 0);
        }
        for (int turn = 0;; turn++) {  // Forwards and backwards, so that a missing barrier shows.
            waiting = 0;
            for (int t = 0; t < threads; t++) {
                threadIdx.x = (turn + blockIdx.x) % 2 ? threads - 1 - t : t;
                swapcontext(&scheduler, &fibers[threadIdx.x]);
            }
            if (waiting == 0) break;
            if (waiting < threads) return 1;
        }
    }
    return 0;
}
#define RUNNER(name) \
    extern "C" int run_##name(int b, int t, void **a) { return run([] { call(name); }, b, t, a); }
"""


class DeviceArray(numpy.ndarray):
    device = types.SimpleNamespace(id=0)

    @property
    def data(self):
        return types.SimpleNamespace(ptr=self.ctypes.data)

    def get(self):
        return numpy.array(self)


def _on_device(function):
    def wrapped(*args, **kwargs):
        result = function(*args, **kwargs)
        return result.view(DeviceArray) if isinstance(result, numpy.ndarray) else result

    return wrapped


@functools.cache
def _compile(folder, source):
    library = folder / "codecs.so"
    text = f"{_RUNTIME}{source}\nRUNNER(encode) RUNNER(compact) RUNNER(decode)"
    flags = "-O1", "-w", "-ffp-contract=off", "-shared", "-fPIC"
    subprocess.run(["c++", *flags, f"-o{library}", "-xc++", "-"], input=text, text=True, check=True)
    return ctypes.CDLL(str(library))


def _kernel(folder, source, name, options):
    def run(grid, block, arguments):
        values = [
            numpy.array(a.data.ptr, "u8") if isinstance(a, DeviceArray) else numpy.array(a)
            for a in arguments
        ]
        assert all(value.size == 1 for value in values), "CuPy takes no host arrays"
        pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        runner = getattr(_compile(folder, source), f"run_{name}")
        assert runner(min(grid[0], 2), block[0], pointers) == 0, "a barrier that not all reach"

    return run


class _Stream(contextlib.nullcontext):
    ptr = 0

    def __init__(self, non_blocking=False):
        super().__init__()

    def record(self):
        return "event"

    def wait_event(self, event):
        assert event == "event"

    def synchronize(self):
        pass


def _nccl(world):
    from mpi4py import MPI

    requests, lengths = [], []

    def queue(post, pointer, count, kind, peer, stream):
        requests.append(post((ctypes.c_ubyte * count).from_address(pointer), peer, 77))
        lengths.append(count if post == world.Irecv else None)

    def end():
        statuses = [MPI.Status() for _ in requests]
        MPI.Request.Waitall(requests, statuses)
        assert all(n in (None, s.Get_count()) for n, s in zip(lengths, statuses, strict=True))
        del requests[:], lengths[:]

    peers = types.SimpleNamespace(
        send=functools.partial(queue, world.Isend), recv=functools.partial(queue, world.Irecv)
    )
    return types.SimpleNamespace(
        available=True,
        NCCL_UINT8=1,
        get_unique_id=lambda: b"id",
        NcclCommunicator=lambda size, identity, rank: peers,
        groupStart=lambda: None,
        groupEnd=end,
    )


class HostCupy(types.ModuleType):
    ndarray = DeviceArray

    def __getattr__(self, name):
        return _on_device(getattr(numpy, name))

    def asarray(self, array):
        return array if isinstance(array, DeviceArray) else numpy.array(array).view(DeviceArray)


@contextlib.contextmanager
def host_cupy(folder, world=None, gpu="0"):
    """Ranks that name different GPUs can use NCCL."""

    class Device(contextlib.nullcontext):
        pci_bus_id = gpu

    cupy = HostCupy("cupy")
    cupy.RawKernel = functools.partial(_kernel, folder)
    cupy.cuda = types.SimpleNamespace(
        Device=Device, Stream=_Stream, get_current_stream=_Stream, nccl=world and _nccl(world)
    )
    launch._kernel.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", cupy)
        patch.setitem(sys.modules, "cupy.cuda", cupy.cuda)
        yield cupy
    launch._kernel.cache_clear()
