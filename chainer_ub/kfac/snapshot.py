"""K-FAC's part of a snapshot: its numbers, and a packed triangle for each factor that is held.

Inverses are left out. They follow from the averages and the damping that they were made with.
"""

from __future__ import annotations

from typing import Any

from chainer_ub._chainer import snapshots
from chainer_ub.kfac.layer import SavedLayer
from chainer_ub.kfac.saved_step import FORMAT
from chainer_ub.kfac.schedule import Schedule

_NUMBERS_NOT_IN_FORMAT_1 = {"has_own_rules": True, "masked": [], "lengths": {}}


def save(serializer: Any, numbers: dict[str, Any], layers: dict[str, SavedLayer]) -> None:
    described = {name: {**vars(e), "schedule": vars(e.schedule)} for name, e in layers.items()}
    snapshots.save(serializer, "header", FORMAT, {"numbers": numbers, "layers": described})


def load(deserializer: Any, is_needed: bool) -> tuple[dict[str, Any], dict[str, SavedLayer]] | None:
    """None if there is no K-FAC state, and it is not needed or the deserializer is not strict."""
    header = snapshots.load(deserializer, "header", FORMAT, partial=True)
    if header is None:
        if not (is_needed and getattr(deserializer, "strict", True)):
            return None
        raise KeyError(
            "the snapshot has no K-FAC state: it is another optimizer's. "
            "Load the model alone, or load with strict=False"
        )
    layers = {}
    for name, fields in header["layers"].items():
        averages = fields["averages"]
        if header["format"] == 1:  # It has their keys.
            averages = [deserializer(key, None) for key in averages]
        fields["averages"] = [] if any(each is None for each in averages) else averages
        layers[name] = SavedLayer(**{**fields, "schedule": Schedule(**fields["schedule"])})
    return _NUMBERS_NOT_IN_FORMAT_1 | header["numbers"], layers
