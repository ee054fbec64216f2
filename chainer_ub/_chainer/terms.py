"""Tells which of a gradient's terms may be overwritten by their sum."""

from __future__ import annotations

import sys

import chainer
import numpy

from chainer_ub._arrays import Array


def _holders(terms: list[chainer.Variable], index: int) -> tuple[int, ...]:
    """The references to a term, to its list of one array, to that array, and to its base."""
    counts = (
        sys.getrefcount(terms[index]),
        sys.getrefcount(terms[index]._data),
        sys.getrefcount(terms[index]._data[0]),
    )
    if terms[index]._data[0].base is None:
        return counts
    return *counts, sys.getrefcount(terms[index]._data[0].base)


# What Python counts for a call differs by its version, so these are measured.
_UNSHARED = [
    _holders([chainer.Variable(numpy.empty(2))], 0),
    _holders([chainer.Variable(numpy.empty(2).reshape(2, 1))], 0),
]


def spare_array(terms: list[chainer.Variable], index: int) -> Array | None:
    """That term's array, if it is dense and nothing but ``terms`` leads to its memory."""
    if type(terms[index].raw_array) is not numpy.ndarray or _holders(terms, index) not in _UNSHARED:
        return None
    array = terms[index].raw_array
    owner = array if array.base is None else array.base
    is_own = type(owner) is numpy.ndarray and owner.flags.owndata
    return array if is_own and array.flags.carray and terms[index].creator_node is None else None
