"""Launches the kernels of kernels.cu on CuPy's current stream."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy

from chainer_ub.codecs._arrays import Array, module_of
from chainer_ub.codecs._frame import BAD_GROUP, Frame, damaged

if TYPE_CHECKING:
    from chainer_ub.codecs._grouped import GroupedCodec

_THREADS = 128
_MOST_BLOCKS = 2**16  # Each block loops over the groups that are left.
OPTIONS = ("--fmad=false",)  # Decoding rounds as it does on a CPU.


def source() -> str:
    here = Path(__file__).parent
    parts = (here.parent / "format.h").read_text(), (here / "kernels.cu").read_text()
    return f"#define SCALAR static __device__ inline\n#define THREADS {_THREADS}\n{''.join(parts)}"


@functools.cache
def _kernel(name: str) -> Any:
    import cupy

    return cupy.RawKernel(source(), name, options=OPTIONS)


def _launch(name: str, frame: Frame, *arguments: Any) -> None:
    if frame.groups:
        by_value = numpy.frombuffer(frame, f"V{len(bytes(frame))}")
        blocks = min(frame.groups, _MOST_BLOCKS)
        _kernel(name)((blocks,), (_THREADS,), (by_value, *arguments))


def encode(codec: GroupedCodec, x: Array, residual: Array | None, seed: int, out: Array) -> int:
    xp, frame = module_of(x), codec._frame(x.shape)
    lengths, used = xp.empty(frame.groups, "int64"), frame.most_body_bytes
    slots = xp.empty(used, "uint8") if frame.indexed else out
    kept = numpy.uint64(0) if residual is None else residual
    _launch("encode", frame, x, kept, numpy.uint32(seed), slots, lengths)
    if frame.indexed and frame.groups:
        ends = xp.cumsum(lengths)
        _launch("compact", frame, slots, lengths, ends, out)
        used = int(ends[-1])
    return frame.seal(out, used, lengths, seed)


def decode(codec: GroupedCodec, payload: Array, out: Array, scale: float, accumulate: bool) -> None:
    xp, frame = module_of(out), codec._frame(out.shape)
    lengths, seed = frame.open(payload)
    malformed = xp.zeros(1, "int32")
    numbers = numpy.uint32(seed), numpy.float32(scale), numpy.int32(accumulate)
    _launch("decode", frame, payload, lengths, xp.cumsum(lengths), out, malformed, *numbers)
    if frame.indexed and int(malformed[0]):
        raise damaged(BAD_GROUP)
