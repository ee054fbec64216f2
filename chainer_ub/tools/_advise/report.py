"""The advice as text."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence

from chainer_ub.tools._advise.advice import Advice
from chainer_ub.tools._advise.recommendation import NEAR_ENOUGH

_LISTED_LAYERS, _WIDTH = 6, 96
_CODERS = {"none": "not coded", "software": "coded in software", "nic": "coded in the NIC"}


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    first, *widths = (max(map(len, column)) for column in zip(head, *rows, strict=True))
    for name, *cells in head, *rows:
        columns = (cell.rjust(width) for cell, width in zip(cells, widths, strict=True))
        yield "  ".join(["", name.ljust(first), *columns]).rstrip()


def _paragraph(text: str) -> list[str]:
    return ["", *textwrap.wrap(text, _WIDTH, break_on_hyphens=False)]


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.1f}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _measured(measured: Advice) -> Iterator[str]:
    yield from _paragraph(
        f"MEASURED on this machine: {measured['model']}, "
        f"{_count(measured['parameters'], 'parameter')}, a batch of {measured['batch']} "
        f"from {measured['data'] or 'random images and labels'}, "
        f"{'in ub.patch(), ' * measured['patched']}"
        f"{_count(measured['threads'], 'thread')}. The {measured['optimizer']} update takes "
        f"{_ms(measured['update_seconds'])} ms."
    )[1:]
    layers = sorted(measured["layers"], key=lambda x: -x["forward_seconds"] - x["backward_seconds"])
    rows = [(f"{layer['kind']} {layer['name']}", layer) for layer in layers[:_LISTED_LAYERS]]
    yield from _table(
        ("Costliest layers", "Parameters", "Forward ms", "Backward ms"),
        [
            (name, f"{x['parameters']:,}", _ms(x["forward_seconds"]), _ms(x["backward_seconds"]))
            for name, x in (*rows, (f"all {len(layers)}", measured))
        ],
    )
    yield ""
    speeds = "encode_seconds_per_byte", "decode_seconds_per_byte"
    yield from _table(
        ("Codec", "Ratio", "Encode GB/s", "Decode GB/s"),
        [
            (each["codec"], f"{each['ratio']:.1f}", *(f"{1e-9 / each[key]:.1f}" for key in speeds))
            for each in measured["codecs"]
        ],
    )


def _steps(cluster: Advice, predicted: Advice) -> Iterator[str]:
    burst = f", burst {cluster['burst_bytes'] / 1e6:.2g} MB" if cluster["burst_bytes"] else ""
    yield from _paragraph(
        f"PREDICTED for {_count(cluster['ranks'], 'rank')}, {cluster['ranks_per_host']} on a host, "
        f"at {cluster['bits_per_second'] / 1e9:.4g} Gb/s a host ({cluster['link']}; latency "
        f"{cluster['latency_seconds'] * 1e6:.0f} us{burst}). Milliseconds a step, against "
        f"{_ms(predicted['alone_seconds'])} with no exchange:"
    )
    rows: dict[str, list[str]] = {}
    for step in predicted["steps"]:
        row = rows.setdefault(step["codec"], [step["codec"], f"{step['sent_bytes'] / 1e6:.2f}"])
        row.append(_ms(step["seconds"]) + (" " if step["keeps_accuracy"] else "*"))
    exchanges = dict.fromkeys(f"{step['exchange']} " for step in predicted["steps"])
    yield from _table(("Codec", "MB a rank", *exchanges), list(rows.values()))
    if not all(step["keeps_accuracy"] for step in predicted["steps"]):
        yield "  * Not recommended on so many ranks: it has cost accuracy, or that is unmeasured."


def _inceptionn(steps: Sequence[Advice]) -> Iterator[str]:
    yield from _paragraph("PREDICTED by INCEPTIONN's models, with a worker on each host:")
    yield from _table(
        ("Scheme", "Communication ms", "Cut", "Step ms"),
        [
            (
                f"{step['scheme']}, {_CODERS[step['coder']]}",
                _ms(step["communication_seconds"]),
                f"{1 - step['communication_seconds'] / steps[0]['communication_seconds']:.1%}",
                _ms(step["seconds"]),
            )
            for step in steps
        ],
    )


def _kfac(steps: Sequence[Advice], refresh: int) -> Iterator[str]:
    yield from _paragraph(
        f"PREDICTED for distributed K-FAC, in ms a step, as the mean over a refresh every {refresh}"
        " steps. To win on the clock it needs so many times fewer steps than the best set-up above:"
    )
    yield from _table(
        (
            "Placement",
            "Codec",
            *map(str.capitalize, steps[0]["stage_seconds"]),
            "Step",
            "Break-even",
        ),
        [
            (
                step["placement"],
                step["codec"] + "+" * (step["exchange"] == "hierarchical"),
                *map(_ms, (*step["stage_seconds"].values(), step["seconds"])),
                f"{step['break_even']:.2f}",
            )
            for step in steps
        ],
    )
    if any(step["exchange"] == "hierarchical" for step in steps):
        yield "  + With the hierarchical exchange."


def _recommendation(predicted: Advice) -> Iterator[str]:
    chosen, exact = predicted["recommendation"], predicted["steps"][0]
    if chosen["optimizer"] == "kfac":
        name = f"K-FAC with {chosen['codec']}"
        reason = f"It wins on the clock at {chosen['kfac_gain']:g} times fewer steps."
    else:
        name = f"{chosen['codec']}, {chosen['exchange']}"
        reason = f"It is the gentlest within {NEAR_ENOUGH - 1:.0%} of the fastest."
    yield from _paragraph(
        f"RECOMMENDED: {name}, at a predicted {_ms(chosen['seconds'])} ms a step where the exact "
        f"{exact['exchange']} exchange takes {_ms(exact['seconds'])}. {reason}"
    )
    yield from ("", *(f"    {line}" for line in chosen["code"]))
    notes = list(chosen["cautions"])
    if predicted["kfac"] and chosen["optimizer"] != "kfac":
        notes.append(
            f"At {chosen['kfac_gain']:g} times fewer steps, K-FAC does not win on the clock."
            if chosen["kfac_gain"]
            else "If you know how many times fewer steps K-FAC needs, give that as --kfac-gain."
        )
    yield from _paragraph(" ".join(notes)) if notes else ()


def text(advice: Advice) -> str:
    measured, predicted = advice["measured"], advice["predicted"]
    lines = [*_measured(measured), *_steps(advice["cluster"], predicted)]
    if predicted["inceptionn"]:
        lines += _inceptionn(predicted["inceptionn"])
    if predicted["kfac"]:
        lines += _kfac(predicted["kfac"], measured["kfac"]["refresh"])
    return "\n".join([*lines, *_recommendation(predicted)])
