"""Runs the doctor, the GPU tests and the GPU benchmark, each in its own process with a deadline.

It goes on past failures, and leaves gpu-check.txt and gpu-check.json. It needs no network.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
CONTENDERS = (
    *(f"{kind} {limit}" for limit in (8, 64, 512) for kind in ("ours", "undivided")),
    "stock",
    "torch",
    "ours 64 tf32",
    "torch tf32",
)
OUTCOMES = "PASSED", "FAILED", "ERROR", "SKIPPED"
# When each stage must have ended, in seconds from the start. Time left over passes to the next.
DEADLINES = {"doctor": 45, "tests": 280, "layers": 420, "networks": 540}


def run(arguments: list[Any], seconds: float, folder: Path) -> dict[str, Any]:
    start = time.monotonic()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-u", *map(str, arguments)]
    with subprocess.Popen(command, cwd=folder, start_new_session=True, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=max(seconds, 1))
            status: int | str = process.returncode
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            (output, errors), status = process.communicate(), "out of time"
        except KeyboardInterrupt:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    elapsed = round(time.monotonic() - start, 1)
    return {"status": status, "seconds": elapsed, "output": output, "errors": errors[-4000:]}


def use_packages(prefix: Path) -> None:
    """Puts a ``pip install --prefix`` folder and the checkout on the path of child processes."""
    paths = [ROOT]
    for site in prefix.glob("**/*-packages"):
        # PYTHONPATH ignores .pth files, and ours mends Chainer.
        (site / "sitecustomize.py").write_text(f"import site\nsite.addsitedir({str(site)!r})\n")
        for kernels in site.glob("chainer_ub/**/_kernels*.so"):
            if not (ROOT / kernels.relative_to(site)).exists():
                shutil.copy(kernels, ROOT / kernels.relative_to(site))
        paths.append(site)
    for library in prefix.glob("**/lib/libmpi.so.*"):
        os.environ.setdefault("MPI4PY_LIBMPI", str(library))
    for launcher in prefix.glob("**/bin/mpiexec"):
        os.environ["PATH"] = f"{launcher.parent}{os.pathsep}{os.environ['PATH']}"
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, paths))


def table(rows: list[dict[str, Any]]) -> list[str]:
    lines = [f"{'ms':22}{'batch':>6}" + "".join(f"{name:>14}" for name in CONTENDERS)]
    for row in rows:
        cells = (f"{row['ms'][name]:.2f}" if name in row["ms"] else "-" for name in CONTENDERS)
        lines.append(f"{row['case']:22}{row['batch']:6}" + "".join(f"{c:>14}" for c in cells))
    for row in rows:
        lines += [f"{row['case']}, {name}: {text}" for name, text in row["errors"].items()]
        differences = row.get("difference", {}).items()
        lines += [
            f"{row['case']}, {name}: output is off by {difference:.0e}"
            for name, difference in differences
            if not difference < (3e-2 if name.endswith("tf32") else 1e-3)  # TF32 keeps ten bits.
        ]
    return lines


def speedups(rows: list[dict[str, Any]], slower: str, faster: str) -> list[float]:
    return [r["ms"][slower] / r["ms"][faster] for r in rows if {slower, faster} <= r["ms"].keys()]


def summary(layers: list[dict[str, Any]], networks: list[dict[str, Any]]) -> list[str]:
    lines = [] if importlib.util.find_spec("torch") else ["PyTorch is not installed."]
    for limit in (8, 64, 512):
        if ratios := speedups(layers + networks, f"undivided {limit}", f"ours {limit}"):
            lines.append(f"Least speed over undivided at {limit} MiB: {min(ratios):.2f}x")
    for ratio in speedups(layers[:1], "undivided 64", "ours 64"):
        lines.append(f"AlexNet's convolutions at 64 MiB: {ratio:.2f}x undivided (the paper: 1.63x)")
    for peer, ours in ("torch", "ours 64"), ("torch tf32", "ours 64 tf32"), ("stock", "ours 64"):
        if ratios := speedups(layers[1:], peer, ours):
            mean = statistics.geometric_mean(ratios)
            lines.append(f"{len(ratios)} single layers, {ours}: {mean:.2f}x {peer}, geometric mean")
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("result"))
    parser.add_argument("--dry-run", action="store_true", help="tiny batches on the CPU")
    parser.add_argument("--packages", type=Path, help="a prefix of carried packages, if it exists")
    args = parser.parse_args()
    if args.packages:
        use_packages(args.packages)
    args.out.mkdir(parents=True, exist_ok=True)
    small = ["--device", "cpu", "--batch", "2", "--repeats", "1"] if args.dry_run else []
    tests = ["-m", "gpu", "-v", "--tb=short", "-p", "no:cacheprovider"]
    tests += [] if args.dry_run else ["--require-cuda"]
    commands = {
        "doctor": ["-m", "chainer_ub", "doctor"],
        "tests": ["-m", "pytest", ROOT / "tests/gpu", *tests],
        **{part: [ROOT / "benchmarks/gpu.py", part, *small] for part in ("layers", "networks")},
    }
    start, stages = time.monotonic(), {}
    for name, arguments in commands.items():
        stages[name] = run(arguments, DEADLINES[name] - (time.monotonic() - start), args.out)
        print(f"{name}: status {stages[name]['status']}, {stages[name]['seconds']} s", flush=True)

    verdicts = [line.split() for line in stages["tests"]["output"].splitlines() if "::" in line]
    counts = Counter(word for words in verdicts for word in words[1:] if word in OUTCOMES)
    layers, networks = (
        [json.loads(line) for line in stages[part].pop("output").splitlines() if line.endswith("}")]
        for part in ("layers", "networks")
    )
    lines = [
        stages["doctor"]["output"],
        *(
            f"{name}: status {stage['status']}, {stage['seconds']} s"
            for name, stage in stages.items()
        ),
        f"Tests: {', '.join(f'{counts[word]} {word.lower()}' for word in OUTCOMES)}",
        *(" ".join(words) for words in verdicts if words[0] in ("FAILED", "ERROR")),
        "\nA dry run on the CPU:" if args.dry_run else "",
        *table(layers + networks),
        "",
        *summary(layers, networks),
    ]
    print(text := "\n".join(lines))
    (args.out / "gpu-check.txt").write_text(text + "\n")
    report = {"stages": stages, "tests": counts, "layers": layers, "networks": networks}
    (args.out / "gpu-check.json").write_text(json.dumps(report, indent=1))
    has_tested = counts["PASSED"] or (args.dry_run and counts["SKIPPED"])
    is_whole = has_tested and not any(row["errors"] for row in layers + networks)
    return 0 if is_whole and not any(stage["status"] for stage in stages.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
