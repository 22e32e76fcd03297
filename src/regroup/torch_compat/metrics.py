"""What torchmetrics' objects have gathered, which their `state_dict` leaves out by default."""

import copy
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch

_COUNTS = ("_update_count", "_num_vals_seen")
_CACHES = ("_computed", "_forward_cache")


def among(modules: Iterable[tuple[str, torch.nn.Module]]) -> dict[str, Any]:
    kind = getattr(sys.modules.get("torchmetrics"), "Metric", ())
    return {name: each for name, each in modules if isinstance(each, kind)}


def of_part(part: torch.nn.Module) -> dict[str, Any]:
    """Those of a metric or a collection of them. A model's own are for its framework to keep."""
    collects = isinstance(part, torch.nn.ModuleDict | torch.nn.ModuleList)
    return among(part.named_modules()) if collects or among([("", part)]) else {}


def states_of(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _state_of(metric) for name, metric in metrics.items()}


def load(metrics: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    for name in metrics.keys() & states.keys():
        metrics[name]._computed = None
        for attribute, value in states[name].items():
            # Each its own copy: a collection shares states only once it has found its groups.
            setattr(metrics[name], attribute, copy.deepcopy(value))


def _state_of(metric: Any) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(metric).items()
        if name in metric._defaults
        or name in _COUNTS
        or (isinstance(value, torch.Tensor) and name not in _CACHES)
    }
