"""K-FAC's part of a snapshot: a JSON header, and a packed triangle for each factor that is held.

Inverses are left out. They follow from the averages and the damping that they were made with.
"""

from __future__ import annotations

import dataclasses
import json
from typing import Any

import numpy

from chainer_ub.kfac.layer import SavedLayer
from chainer_ub.kfac.schedule import Schedule

FORMAT = 1


def save(serializer: Any, numbers: dict[str, Any], layers: dict[str, SavedLayer]) -> None:
    described, count = {}, 0
    for name, layer in layers.items():
        keys = [f"factor_{count + index}" for index in range(len(layer.averages))]
        count += len(keys)
        for key, packed in zip(keys, layer.averages, strict=True):
            serializer(key, packed)
        described[name] = {**vars(layer), "schedule": dataclasses.asdict(layer.schedule)}
        described[name]["averages"] = keys
    header = json.dumps({"format": FORMAT, "numbers": numbers, "layers": described})
    serializer("header", numpy.frombuffer(header.encode(), numpy.uint8))


def load(deserializer: Any) -> tuple[dict[str, Any], dict[str, SavedLayer]] | None:
    """None if there is no K-FAC state and the deserializer is not strict."""
    try:
        stored = deserializer("header", None)
    except (KeyError, ValueError):
        raise KeyError(
            "the snapshot has no K-FAC state: it is another optimizer's. "
            "Load the model alone, or load with strict=False"
        ) from None
    if stored is None:
        return None
    try:
        header = json.loads(stored.tobytes())
        version = header["format"]
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"the snapshot's K-FAC header is damaged: {error!r:.80}") from None
    if version != FORMAT:
        raise ValueError(
            f"the snapshot has K-FAC format {version}, and this chainer_ub reads {FORMAT}: upgrade"
        )
    layers = {}
    for name, fields in header["layers"].items():
        averages = [deserializer(key, None) for key in fields["averages"]]
        fields["averages"] = [] if any(each is None for each in averages) else averages
        layers[name] = SavedLayer(**{**fields, "schedule": Schedule(**fields["schedule"])})
    return header["numbers"], layers
