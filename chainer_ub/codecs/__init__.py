"""Codecs turn arrays into short payloads and back. They hold no state and never import Chainer.

>>> import numpy
>>> codec = get("inceptionn", error_bound=2**-10)
>>> x = numpy.linspace(-0.1, 0.1, 1000, dtype="float32")
>>> payload = codec.encode(x)
>>> bool(abs(codec.decode(payload, x.shape) - x).max() <= 2**-10)
True
"""

from chainer_ub.codecs._codec import Codec, PayloadError
from chainer_ub.codecs._registry import get, names, register

__all__ = ["Codec", "PayloadError", "get", "names", "register"]
