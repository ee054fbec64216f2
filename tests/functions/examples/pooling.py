from functools import partial

import chainer.functions as F

IMAGES = 4, 8, 32, 33
EXAMPLES = {
    "max_pooling_2d": (partial(F.max_pooling_2d, ksize=3, stride=2), IMAGES),
}
