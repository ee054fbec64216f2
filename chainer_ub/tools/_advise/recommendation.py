"""Picks one set-up. Its limits on accuracy are those of docs/communicator-benchmarks.rst."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from chainer_ub.collectives._auto import pick
from chainer_ub.tools._advise.prediction import KfacStep, Step
from chainer_ub.tools._advise.profile import ADAPTIVE_16, codec_arguments

NEAR_ENOUGH = 1.05
_NEAR_ENOUGH_TO_THE_DEFAULT = 1.02
_MOST_MEASURED_RANKS = 16
_EXCHANGES = "pairwise", "hierarchical", "ring"  # Of equals, the first is taken.
# The gentlest first, each with the most ranks on which it is recommended.
_CODECS: dict[str, float] = {
    **dict.fromkeys(("exact", "fp16", "bf16", "int8", "int4", "inceptionn"), math.inf),
    **dict.fromkeys(("onebit", "rotated", "threshold"), math.inf),
    ADAPTIVE_16: _MOST_MEASURED_RANKS,
    "adaptive": 4,
}


class Recommendation(NamedTuple):
    optimizer: str
    """``first-order`` or ``kfac``."""
    step: Step | KfacStep
    first_order: Step
    """The best without K-FAC."""
    code: list[str]
    cautions: list[str]


def keeps_accuracy(step: Step, ranks: int) -> bool:
    """As far as is known. A ring codes a sum again at every hop, which has not been measured."""
    recodes = step.exchange == "ring" and step.codec != "exact" and ranks > 2
    return not recodes and ranks <= _CODECS.get(step.codec, 0)


def best_first_order(steps: Sequence[Step], ranks: int) -> Step:
    best = {}
    for codec in _CODECS:
        own = {s.exchange: s for s in steps if s.codec == codec and keeps_accuracy(s, ranks)}
        if own:
            seconds = {
                exchange: own[exchange].seconds for exchange in _EXCHANGES if exchange in own
            }
            best[codec] = own[pick(seconds, _NEAR_ENOUGH_TO_THE_DEFAULT)]
    return best[pick({codec: step.seconds for codec, step in best.items()}, NEAR_ENOUGH)]


def best_kfac(steps: Sequence[KfacStep]) -> KfacStep:
    by_codec = {step.codec: step for step in sorted(steps, key=lambda step: -step.seconds)}
    seconds = {codec: by_codec[codec].seconds for codec in _CODECS if codec in by_codec}
    return by_codec[pick(seconds, NEAR_ENOUGH)]


def _communicator(label: str, exchange: str) -> str:
    name, options = codec_arguments(label)
    arguments = [f'"{name}"', *(f"{key}={value}" for key, value in options.items())]
    arguments += [f'exchange="{exchange}"'] * (exchange != "pairwise")
    return f"comm = ub.create_communicator({', '.join(arguments)})"


def recommend(
    steps: Sequence[Step],
    kfac: Sequence[KfacStep],
    ranks: int,
    gain: float | None,
) -> Recommendation:
    """K-FAC takes ``gain`` times fewer steps, if known."""
    step, cautions = best_first_order(steps, ranks), []
    chosen: Step | KfacStep = step
    if kfac and gain and best_kfac(kfac).seconds < gain * step.seconds:
        kind, chosen = "kfac", best_kfac(kfac)
        placement = f'placement="{best_kfac(kfac).placement}"'
        code = [_communicator(chosen.codec, chosen.exchange)]
        code.append(f"optimizer = ub.optimizers.DistributedKFAC(comm, {placement})")
    else:
        kind, code = "first-order", [_communicator(step.codec, step.exchange)]
        code.append("optimizer = ub.create_multi_node_optimizer(optimizer, comm)")
        if step.codec == "inceptionn":
            cautions.append("Its error bound is absolute, so its ratio moves with the gradients.")
    measured_on = 2 if kind == "kfac" else _MOST_MEASURED_RANKS
    if chosen.codec != "exact" and ranks > measured_on:
        cautions.append(
            f"Its accuracy has been measured on at most {measured_on} ranks: "
            "compare a short run with the exact exchange."
        )
    return Recommendation(kind, chosen, step, code, cautions)
