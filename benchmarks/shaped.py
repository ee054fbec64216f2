"""Runs MPI ranks over a really shaped link, on one Linux machine.

    python benchmarks/shaped.py GBIT RANKS SCRIPT [ARGS...]

The ranks talk by TCP over the loopback device of a network namespace of their own, whose token
bucket gives each rank GBIT Gb/s. It needs iproute2, and MPICH as mpi4py's MPI.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

_OVER_TCP = {"MPIR_CVAR_CH4_NETMOD": "ofi", "MPIR_CVAR_NOLOCAL": "1", "FI_PROVIDER": "tcp"}
_SHAPE = 'ip link set lo up && tc qdisc add dev lo root tbf rate "$0" burst 1mb latency 100ms'
_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])


def run_shaped(gigabits: float, ranks: int, arguments: Sequence[str]) -> int:
    """Runs Python with these arguments on each rank, and returns the exit status."""
    rate = f"{round(gigabits * ranks * 1000)}mbit"  # All ranks share the one device.
    launch = "mpiexec", "-iface", "lo", "-n", str(ranks), sys.executable, *arguments
    command = "unshare", "-rn", "sh", "-c", f'{_SHAPE} && exec "$@"', rate, *launch
    return subprocess.run(command, env={**os.environ, **_OVER_TCP, "PATH": _PATH}).returncode


def kernel_bytes() -> int:
    """What all ranks have sent so far by the kernel's count, with TCP's headers and acks."""
    command = "tc", "-s", "-j", "qdisc", "show", "dev", "lo"
    return int(json.loads(subprocess.check_output(command))[0]["bytes"])


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    sys.exit(run_shaped(float(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]))
