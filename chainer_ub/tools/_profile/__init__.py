"""Where the time of training steps goes."""

from chainer_ub.tools._profile.block import profile

__all__ = ["profile"]
