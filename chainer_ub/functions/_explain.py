"""The plans in use, as a table."""

from __future__ import annotations

from chainer_ub._tables import aligned, format_bytes
from chainer_ub.convolution import bands, runtime
from chainer_ub.convolution.planner import Stretch
from chainer_ub.convolution.problem import Task


def _describe(task: Task, segment: Stretch) -> str:
    option = segment.option
    text = f"{segment.repeats} x {option.algorithm}({option.size})"
    if option.bands > 1 and task.problem.depth:
        text += f" in {option.bands} or more pieces"
    elif option.bands > 1:
        text += f" in {len(bands.split(task, option.bands).tops)} bands"
    return text


def _row(entry: runtime.Entry) -> dict[str, str]:
    task, plan = entry.task, entry.plan
    limit = "total workspace" if entry.is_divided else "workspace limit"
    return {
        "layer": entry.layer or "-",
        "convolution": f"{task.problem} {task.dtype}",
        "batch": str(entry.batch),
        "pass": str(task.kind),
        "micro-batches": " + ".join(_describe(task, segment) for segment in plan.segments),
        "workspace": format_bytes(plan.workspace),
        "time": f"{plan.seconds * 1e3:.2f} ms",
        "planned": f"{limit}, by cost model" if entry.settings.deterministic else limit,
        "remarks": entry.remark,
    }


def explain() -> str:
    """A table of every convolution pass planned so far, with its latest plan.

    ``4 x winograd(8)`` is four micro-batches of eight images. A deconvolution appears as the
    convolution whose backward-data pass it is.
    """
    with runtime.shared.lock:
        entries = list(runtime.shared.entries.values())
    if not entries:
        return "No convolution has been planned yet."
    layers = dict.fromkeys((entry.layer, entry.task.problem, entry.batch) for entry in entries)
    order = {layer: index for index, layer in enumerate(layers)}
    entries.sort(key=lambda entry: order[entry.layer, entry.task.problem, entry.batch])
    rows = list(map(_row, entries))
    return "\n".join(aligned([list(rows[0]), *(list(row.values()) for row in rows)]))
