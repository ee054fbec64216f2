"""Reads text from HDF5 as text. h5py 3 gives bytes, which Chainer turns into ``"b'abc'"``."""

from __future__ import annotations

from typing import Any


def read(dataset: Any, replaced: object) -> Any:
    """The dataset's contents, to stand in for ``replaced``."""
    import h5py
    import numpy

    text = h5py.check_string_dtype(dataset.dtype)
    if text and (isinstance(replaced, str) or (replaced is None and text.encoding == "utf-8")):
        return dataset.asstr("utf-8")[()]
    return numpy.asarray(dataset)
