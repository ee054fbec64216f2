import chainer.functions as F

IMAGES = 4, 8, 32, 33
EXAMPLES = {
    "relu": (F.relu, IMAGES),
    "add": (F.add, IMAGES, IMAGES),
}
