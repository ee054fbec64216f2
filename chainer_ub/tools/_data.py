"""Fills Chainer's data cache from idx files, since its download addresses are dead."""

from __future__ import annotations

import gzip
import math
import os
import tempfile
import zlib
from pathlib import Path

import chainer
import numpy

_PARTS = {"train": "train", "test": "t10k"}
_UNSIGNED_BYTES = b"\0\0\x08"


def read_idx(path: Path) -> numpy.ndarray:
    """An idx file of unsigned bytes, gzipped if its name says so."""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            data = file.read()
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    if not data.startswith(_UNSIGNED_BYTES) or len(data) < 4 or len(data) < 4 + 4 * data[3]:
        raise ValueError(f"{path} is not an idx file of bytes")
    shape = numpy.frombuffer(data, ">u4", count=data[3], offset=4).tolist()
    values = numpy.frombuffer(data, "uint8", offset=4 + 4 * len(shape))
    if len(values) != math.prod(shape):
        raise ValueError(f"{path} holds {len(values)} values, but its header says {shape}")
    return values.reshape(shape)


def _read(folder: Path, prefix: str, kind: str) -> numpy.ndarray:
    paths = sorted(
        path for path in folder.glob(f"{prefix}-{kind}[-.]idx?-ubyte*") if path.is_file()
    )
    if not paths:
        raise ValueError(f"{folder} has no file like {prefix}-{kind}-idx?-ubyte.gz")
    return read_idx(paths[0])


def read_part(folder: Path, part: str) -> tuple[numpy.ndarray, numpy.ndarray]:
    """The 28×28 images and the labels of ``train`` or ``test``."""
    images, labels = (_read(folder, _PARTS[part], kind) for kind in ("images", "labels"))
    if images.shape[1:] != (28, 28) or labels.shape != images.shape[:1]:
        raise ValueError(
            f"{folder} has {part} images of shape {images.shape} and labels of shape "
            f"{labels.shape}; expected 28×28 images, and a label for each"
        )
    return images, labels


def fill_cache(name: str, folder: Path, replace: bool) -> list[str]:
    """Returns a line on each part. Nothing is written unless both parts are sound."""
    parts = {part: read_part(folder, part) for part in _PARTS}
    cache = Path(chainer.dataset.get_dataset_directory(f"pfnet/chainer/{name}"))
    present = [path for part in parts if (path := cache / f"{part}.npz").exists()]
    if present and not replace:
        raise ValueError(f"{present[0]} exists; pass --force to replace it")
    for part, (images, labels) in parts.items():
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            written = Path(scratch, f"{part}.npz")
            numpy.savez(written, x=images.reshape(-1, 784), y=labels)
            os.replace(written, cache / written.name)
    return [f"{len(labels)} images in {cache / part}.npz" for part, (_, labels) in parts.items()]
