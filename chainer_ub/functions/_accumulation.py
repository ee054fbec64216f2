"""Adds a gradient's terms in place, where one of them is of no further use."""

from __future__ import annotations

import chainer
import numpy

from chainer_ub._chainer.terms import spare_array


def add_in_place(terms: list[chainer.Variable]) -> None:
    if len(terms) != 2 or chainer.config.enable_backprop or chainer.get_function_hooks():
        return
    for kept in (0, 1):
        total = spare_array(terms, kept)
        if total is not None and type(other := terms[1 - kept].raw_array) is numpy.ndarray:
            if (total.shape, total.dtype) == (other.shape, other.dtype):
                total += other
                del terms[1 - kept]
            return
