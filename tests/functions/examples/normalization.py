from functools import partial

import chainer.functions as F

IMAGES = 4, 8, 32, 33
EXAMPLES = {
    "batch_normalization": (F.batch_normalization, IMAGES, (8,), (8,)),
    # A random variance may be negative.
    "fixed_batch_normalization": (partial(F.fixed_batch_normalization, eps=9), IMAGES, *[(8,)] * 4),
}
