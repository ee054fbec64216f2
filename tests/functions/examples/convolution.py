from functools import partial

import chainer.functions as F

IMAGES = 4, 8, 32, 33
EXAMPLES = {
    "convolution_2d": (partial(F.convolution_2d, pad=1), IMAGES, (4, 8, 3, 3), (4,)),
    "deconvolution_2d": (partial(F.deconvolution_2d, stride=2), IMAGES, (8, 4, 2, 2), (4,)),
    "convolution_nd": (partial(F.convolution_nd, pad=1), (2, 8, 6, 9, 10), (4, 8, 3, 3, 3), (4,)),
    "deconvolution_nd": (partial(F.deconvolution_nd, stride=2), (4, 8, 99), (8, 4, 4), (4,)),
}
