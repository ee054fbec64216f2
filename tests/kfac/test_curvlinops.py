"""Kronecker products against an independent library. Needs curvlinops-for-pytorch."""

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
import pytest
from kfac.models import build
from support import assert_close, random

from chainer_ub.optimizers import KFAC

curvlinops = pytest.importorskip("curvlinops")
torch = pytest.importorskip("torch")


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("stride", "pad", "dilate"), [(1, 0, 1), ((2, 1), 1, 1), (1, (1, 2), 2)])
def test_linear_and_convolution_blocks(stride, pad, dilate, bias):
    x, labels = random(7, 2, 6, 5, dtype="float64"), numpy.arange(7) % 3
    with chainer.using_config("dtype", "float64"):
        model = build(
            lambda: chainer.Sequential(
                L.Convolution2D(2, 3, (3, 2), stride, pad, dilate=dilate, nobias=not bias),
                F.tanh,
                L.Linear(None, 4, nobias=not bias),
                F.tanh,
                L.Linear(4, 3, nobias=not bias),
            )
        )
        optimizer = KFAC(lr=0).setup(model)
        optimizer.update(lambda: F.softmax_cross_entropy(model(x), labels))
    nn, ours = torch.nn, [param for index in (0, 2, 4) for param in model[index].params()]
    twin = nn.Sequential(
        nn.Conv2d(2, 3, (3, 2), stride, pad, dilate, bias=bias),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(model[2].W.shape[1], 4, bias=bias),
        nn.Tanh(),
        nn.Linear(4, 3, bias=bias),
    ).double()
    for theirs, param in zip(twin.parameters(), ours, strict=True):
        theirs.data = torch.from_numpy(param.array)
    operator = curvlinops.KFACLinearOperator(
        twin,
        nn.CrossEntropyLoss(),
        list(twin.parameters()),
        [(torch.from_numpy(x), torch.from_numpy(labels))],
        fisher_type="empirical",
        separate_weight_and_bias=False,
    )
    expected = (operator @ torch.eye(operator.shape[0], dtype=torch.float64)).numpy()
    start = 0
    layers = {layer.block.link: layer for layer in optimizer._preconditioner.catalog.layers}
    for link in (model[0], model[2], model[4]):
        A, G = (average.chunks[0][0] for average in layers[link].averages)
        index = numpy.arange(len(G) * len(A)).reshape(len(G), len(A))
        order = numpy.r_[index[:, :-1].ravel(), index[:, -1]] if bias else index.ravel()
        block = slice(start, start := start + len(order))
        assert_close(numpy.kron(G, A)[order][:, order], expected[block, block], 1e-12)
    assert start == len(expected)
