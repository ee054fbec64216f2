"""Layer and group normalization. Instance normalization is one group for each channel."""

from __future__ import annotations

from collections.abc import Sequence

from chainer.functions.normalization import group_normalization, layer_normalization

from chainer_ub._arrays import Array
from chainer_ub.functions._direct import DirectNode, number
from chainer_ub.functions._fused import Op, kernels_for
from chainer_ub.native.errors import Refusal
from chainer_ub.ops.group_normalization import CHECK, normalize_groups, normalize_groups_gradient


class _InGroups(DirectNode):
    groups: int
    moments: Array | None = None
    """The groups' means and inv_std, if our kernel ran the forward pass."""

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        (x, gamma, beta), eps = inputs, number(self.eps)
        y, self.moments = normalize_groups(kernels_for(x), x, self.groups, gamma, beta, eps)
        self.retain_inputs((0, 1))
        return (y,)

    def gradients(self, indexes: Sequence[int], gy: Array) -> Sequence[Array]:
        if self.moments is None:
            raise Refusal("Chainer ran the forward pass")
        x, gamma = self.kept_input(0), self.kept_input(1)
        return normalize_groups_gradient(kernels_for(gy), x, gy, self.groups, gamma, self.moments)


class LayerNormalization(_InGroups, layer_normalization.LayerNormalization):
    groups = 1

    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        if inputs[0].ndim != 2:
            raise Refusal("the input is not a matrix")
        return super().fused(inputs)


class GroupNormalization(_InGroups, group_normalization.GroupNormalization):
    def fused(self, inputs: Sequence[Array]) -> tuple[Array]:
        outputs = super().fused(inputs)
        self.mean, self.inv_std = self.moments  # type: ignore[misc]
        return outputs


OPS = {
    "layer_normalization": Op([LayerNormalization], CHECK),
    "group_normalization": Op([GroupNormalization], CHECK),
}
