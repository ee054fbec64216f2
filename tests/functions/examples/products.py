import chainer.functions as F

EXAMPLES = {
    "linear": (F.linear, (32, 300), (40, 300), (40,)),
}
