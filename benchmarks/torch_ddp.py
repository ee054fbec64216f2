"""PyTorch's DistributedDataParallel over gloo, among the ranks that mpiexec started."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mpi4py import MPI

WORLD = MPI.COMM_WORLD


@contextmanager
def process_group() -> Iterator[None]:
    import torch

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        meeting = f"file://{WORLD.bcast(folder)}/meeting"
        torch.distributed.init_process_group(
            "gloo", meeting, rank=WORLD.rank, world_size=WORLD.size
        )
        yield


def distributed(local: Any, hook: str, **options: Any) -> Any:
    import torch
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    # Over gloo, PowerSGD's messages for several buckets get out of order and crash it.
    bucket_mb = 100 if hook.startswith("PowerSGD") else None
    model = torch.nn.parallel.DistributedDataParallel(
        local,
        gradient_as_bucket_view=True,
        bucket_cap_mb=bucket_mb,
        forward_sync_buffers=False,
        **options,
    )
    if hook == "fp16":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif hook != "exact":
        state = powerSGD_hook.PowerSGDState(None, int(hook.split()[1]), start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return model
