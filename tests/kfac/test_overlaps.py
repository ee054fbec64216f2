"""The shared products against the patches that stock Chainer unfolds."""

import numpy
from chainer.utils.conv import im2col_cpu
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, problems, random

from chainer_ub.kfac.blocks import overlaps
from chainer_ub.kfac.factors import Factor, Shape


@settings(max_examples=40)
@given(problems(kernels=(1, 2, 3, 4), strides=[1]), st.booleans(), st.sampled_from([7, 50, 1200]))
def test_sums_equal_those_of_the_patches(problem, has_bias, widest):
    problem = problem._replace(in_channels=problem.group_in, groups=1)
    images = random(*problem.x_shape(2), dtype="float64") + 1
    _, _, kernel, stride, pad, dilate = zip(problem.rows, problem.columns, strict=True)
    patches = im2col_cpu(images, *kernel, *stride, *pad, dy=dilate[0], dx=dilate[1])
    columns = numpy.moveaxis(patches, 0, -1).reshape(problem.terms, -1)
    columns = numpy.vstack([columns, numpy.ones_like(columns[:1])][: 1 + has_bias])
    sums = Factor.zeros(Shape(1, len(columns), widest), numpy, "d")
    for image in images:
        overlaps.add_overlapping(problem, image[None], sums, 0.5)
    for cut, [chunk] in zip(sums.shape.cuts, sums.chunks, strict=True):
        assert_close(chunk, columns[cut] @ columns[cut].T / 2, 1e-12)
