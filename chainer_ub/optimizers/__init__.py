"""K-FAC optimizers, which stand in for any of Chainer's."""

from chainer_ub.kfac.blocks.base import KroneckerBlock
from chainer_ub.kfac.blocks.registry import register_block
from chainer_ub.optimizers._distributed import DistributedKFAC
from chainer_ub.optimizers._kfac import KFAC

__all__ = ["KFAC", "DistributedKFAC", "KroneckerBlock", "register_block"]
