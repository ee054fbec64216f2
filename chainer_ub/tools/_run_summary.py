"""The lines with which a run ends: what was in force."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import chainer

from chainer_ub import compat
from chainer_ub._chainer.wrapping import Wrappers
from chainer_ub.convolution import runtime
from chainer_ub.native import kernels
from chainer_ub.native.host import host
from chainer_ub.tools._exchanges import Exchanges, traffic


def _layers(are_patched: bool) -> str:
    if not are_patched:
        return "as the script has them (--no-layers)"
    isa, threads = kernels.instruction_set("ops"), host.threads()
    cpu = f"{isa} kernels on {threads} thread{'s' * (threads > 1)}" if isa else "no CPU kernels"
    passes = len(runtime.shared.entries)
    return f"ours, with {cpu}" + f" and {passes} planned convolution passes" * bool(passes)


class Summary:
    """Notes the optimizers and communicators that a script makes, until it is closed."""

    def __init__(self, layers: bool) -> None:
        self._layers, self._optimizers = layers, dict[str, bool]()
        self._exchanges, self._wrappers = Exchanges(), Wrappers()
        self._wrappers.wrap(chainer.Optimizer, "setup", self._set_up)
        compat.when_imported(
            "chainermn.communicators.mpi_communicator_base", self._watch_communicators
        )

    def close(self) -> None:
        self._wrappers.close()
        self._exchanges.close()

    def _set_up(self, proceed: Callable[..., Any], optimizer: Any, link: Any) -> Any:
        self._optimizers[type(optimizer).__name__] = hasattr(optimizer, "exchanges_gradients")
        return proceed(optimizer, link)

    def _watch_communicators(self, module: ModuleType) -> None:
        def made(proceed: Callable[..., None], communicator: Any, mpi_comm: Any) -> None:
            proceed(communicator, mpi_comm)
            self._exchanges.note(communicator)

        self._wrappers.wrap(module.MpiCommunicatorBase, "__init__", made)

    def _exchange(self) -> str:
        made = self._exchanges.communicators
        if busy := [each for each in made if hasattr(each, "stats") and each.stats.raw_bytes]:
            busiest = max(busy, key=lambda each: each.stats.raw_bytes)
            sent = traffic(busiest.stats.sent_bytes, busiest.stats.raw_bytes)
            return f"{self._exchanges.describe(busiest)}; this rank {sent}"
        return self._exchanges.describe(made[0]) if made else "none, with no communicator"

    def lines(self) -> list[str]:
        kfacs = [name for name, is_kfac in self._optimizers.items() if is_kfac]
        others = [name for name in self._optimizers if name not in kfacs]
        optimizers = ", ".join(kfacs[-1:] + others) or "none was set up"
        said = {"layers": _layers(self._layers), "exchange": self._exchange(), "update": optimizers}
        return [f"chainer_ub: {subject}: {words}" for subject, words in said.items()]
