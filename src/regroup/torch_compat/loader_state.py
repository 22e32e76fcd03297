"""What State has to know of DataLoader, and of torchdata's StatefulDataLoader."""

import copy
import sys
from typing import Any

import torch
from torch.utils.data import DataLoader


def loader_with(loader: DataLoader[Any], changes: dict[str, Any]) -> DataLoader[Any]:
    """A copy, since a loader refuses another sampler once it is built."""
    other = copy.copy(loader)
    vars(other).update(changes, _iterator=None)
    return other


def is_stateful_loader(part: object) -> bool:
    return hasattr(part, "_initial_iter_for_state_dict")


def stateful_loaders_state(loader: Any) -> Any:
    """Asking a loader that was just restored would make its iterator, before any `set_epoch`."""
    pending = loader._iterator is None and loader.next_iter_state
    return pending or loader.state_dict()


def load_stateful_loader(loader: Any, state: Any) -> None:
    """The iterator that goes on from `state` draws a seed, which the unbroken run did not."""
    taken = None if loader._initial_iter_for_state_dict else loader._iterator
    loader.load_state_dict(state)

    def without_a_draw() -> Any:
        del loader._get_iterator
        with torch.random.fork_rng(devices=[]):
            return loader._get_iterator()

    loader._get_iterator = without_a_draw
    unshared = object()  # What a local alone counts for differs between Pythons.
    if taken is not None and sys.getrefcount(taken) > sys.getrefcount(unshared):
        # The script has taken an iterator above its loop. That one becomes the restored one.
        made = loader._get_iterator()
        taken.__dict__, made.__dict__ = made.__dict__, taken.__dict__
        loader._iterator = taken
