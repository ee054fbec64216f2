"""The copying kernels, for every instruction set, against NumPy."""

import numpy
import pytest

from chainer_ub.native.kernels import Kernels, instruction_sets
from chainer_ub.ops.base import dense
from chainer_ub.ops.copies import copy_into


def view_in(rng, shape, dtype):
    """An array of distinct values, and a view of this shape with its axes in any order."""
    order, steps = rng.permutation(len(shape)), rng.choice([1] * 7 + [2, -1], len(shape))
    spare = rng.choice([0, 0, 0, 3], len(shape))
    sizes = [shape[a] * abs(steps[a]) + spare[a] for a in order]
    whole = numpy.arange(numpy.prod(sizes, dtype=int), dtype=dtype).reshape(sizes)

    def view(array):
        stepped = array.transpose(numpy.argsort(order))[
            (*(slice(None, None, s) for s in steps), ...)
        ]
        return stepped[(*map(slice, shape), ...)]

    return whole, view


@pytest.mark.parametrize("isa", instruction_sets())
def test_a_copy_writes_its_target_and_nothing_else(isa):
    rng = numpy.random.default_rng(0)
    shapes = [(), (0, 3), (20_011,), (300, 131), (2, 9000), *[(2, 33), (33, 2)] * 8]
    shapes += [rng.choice([1, 2, 3, 16, 21], rng.integers(1, 4)) for _ in range(150)]
    for shape in map(tuple, shapes):
        dtype, kernels = (
            rng.choice(["f4", "f8", "i4"]),
            Kernels("ops", isa, int(rng.choice([1, 3]))),
        )
        thin = [1 if rng.random() < 0.1 else size for size in shape]
        (target, of_target), (source, of_source) = (view_in(rng, s, dtype) for s in (shape, thin))
        x, expected = numpy.broadcast_to(of_source(numpy.array(-source)), shape), target.copy()
        of_target(expected)[...] = x
        copy_into(kernels, of_target(target), x)
        assert numpy.array_equal(target, expected)
        assert numpy.array_equal(dense(x)[0].reshape(shape), x)
