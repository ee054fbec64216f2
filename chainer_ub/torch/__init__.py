"""The quantized exchange for PyTorch, over torch.distributed. It needs neither MPI nor Chainer."""

from chainer_ub.torch._hook import QuantizationState, quantization_hook
from chainer_ub.torch._optimizer import DistributedOptimizer

__all__ = ["DistributedOptimizer", "QuantizationState", "quantization_hook"]
