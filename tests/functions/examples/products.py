import chainer
import chainer.functions as F
from chainer.functions.math.matmul import BatchMatMul


def linear_of_gradients(x, w, b, for_x, for_w):
    """The gradients' nodes run only where a graph of them is built."""
    y = F.linear(x, w)
    (gx,) = chainer.grad([y], [x], [for_x], enable_double_backprop=True)
    (gw,) = chainer.grad([y], [w], [for_w], enable_double_backprop=True)
    return F.linear(gx, gw, b)


def batch_matmul(a, b):
    with chainer.using_config("type_check", False):  # It would insist on float32.
        return BatchMatMul(transb=True).apply((a, b))[0]


EXAMPLES = {
    "linear": (linear_of_gradients, (32, 300), (40, 300), (40,), (32, 40), (32, 40)),
    "matmul": (F.matmul, (2, 3, 20, 17), (2, 3, 17, 33)),
    "batch_matmul": (batch_matmul, (3, 20, 17), (3, 33, 17)),
    "einsum": (lambda a, b: F.einsum("bqhd,bkhd->bhqk", a, b), (2, 9, 3, 17), (2, 20, 3, 17)),
    "tensordot": (lambda a, b: F.tensordot(a, b, ((0, 2), (2, 1))), (4, 9, 5), (7, 5, 4)),
    "lstm": (lambda c, x: F.lstm(c, x)[1], (9, 21), (7, 84)),
}
