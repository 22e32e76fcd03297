"""A State's side of `regroup drill`, and of `--inject` with step=.

In a drill a rank notes each step in the drill's scratch folder, under `--compare` with a digest of
every value. For a fault by step it tells its node of that step, and waits there if it is to be hit.
"""

import contextlib
import functools
import hashlib
import itertools
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch

from regroup.core import config
from regroup.core.drill import faults, trail
from regroup.core.errors import InjectedFault, StateError
from regroup.core.text import one_line
from regroup.core.wire import messages as m
from regroup.state import diverging
from regroup.state.capture import layout, tree
from regroup.state.capture.parts import Parts
from regroup.state.parts.kinds import Part
from regroup.state.ranks import say
from regroup.torch_compat import flag
from regroup.worker import identity
from regroup.worker.monitor import probe

_KEY_DEPTH = 3  # As in `param_groups.0.lr`. What lies deeper shares a digest.
_NUMBERED_ITEMS = 64
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_TIMINGS = ("_runtime", "_per_second", "_preparation_time")  # In the logs of transformers.
_SEEDED_IN_WORKERS = ("python", "numpy", "torch")  # By a DataLoader, from the generator of torch.


class Drill:
    """One State's, for one attempt.

    `name` is the same for that State on every rank and in every attempt. With None it is the
    count of those before it in this attempt.
    """

    def __init__(self, parts: Sequence[Part], name: str | None) -> None:
        attempt, folder = identity.attempt(), os.environ.get(trail.FOLDER_VARIABLE)
        self._parts = parts
        self._name = name or str(next(_numbers(attempt)))
        self._probe = probe.current()
        self._rank = int(os.environ.get("RANK", 0))
        self._folder = Path(folder or "")
        self._orders = orders = _read_orders(self._folder) if folder else None
        self._notes = self._folder / trail.notes_file(attempt, self._rank)
        self._keys: tuple[trail.Key, ...] | None = None
        counts = self._probe and (orders is None or orders.struck in (None, self._name))
        self._marks = _marks(attempt) if counts else []
        self._unchecked: Callable[[], str] = str
        self._nan_is_next = False

    def directory(self, path: Path | None) -> Path | None:
        """Where the checkpoints go that the script wants in `path`."""
        if path is None or self._orders is None:
            return path
        if path.is_relative_to(self._folder):
            return path
        return self._folder / hashlib.sha256(os.fsencode(os.path.abspath(path))).hexdigest()[:16]

    def resumed(self, step: int) -> None:
        self._note(step, restored=True)

    def begin(self, parts: Parts, checks: bool) -> None:
        self._unchecked = functools.partial(diverging.why_not, parts, checks)

    def wants_snapshot(self, step: int) -> bool:
        if not (self._marks or self._nan_is_next):
            return False
        # All ranks have to snapshot the same steps, and another node may have other faults.
        alone = os.environ.get("GROUP_WORLD_SIZE") == "1"
        struck = any(mark.step <= step and mark.rank is not None for mark in self._marks)
        return alone and (struck or self._nan_is_next)

    def step_done(self, step: int) -> None:
        reached = [mark for mark in self._marks if mark.step <= step]
        nans = [mark for mark in reached if mark.nan]
        unchecked = self._unchecked() if nans else ""
        self._nan_is_next = any(mark.rank is not None for mark in nans)
        self._note(step, restored=False, unchecked=unchecked)
        if not (reached and (ours := self._probe)):
            return
        self._marks[:] = [mark for mark in self._marks if mark.step > step]
        if unchecked and any((mark.rank or 0) == self._rank for mark in nans):
            say(f"--inject diverged does not apply: {unchecked}", on_any_rank=True)
        ours.send(m.Stepped(step))
        mine = [mark for mark in reached if mark.rank == self._rank]
        _await_fault(lambda: all(mark.nan and (unchecked or ours.owes_nan) for mark in mine))

    def _note(self, step: int, restored: bool, unchecked: str = "") -> None:
        if not (self._orders and self._probe):
            return
        digests = digests_of(self._parts) if self._orders.compare else {}
        keys = tuple(digests)
        news = None if keys == self._keys else keys
        note = trail.Note(self._name, step, restored, news, "".join(digests.values()), unchecked)
        with contextlib.suppress(OSError), self._notes.open("ab") as file:
            file.write(msgspec.json.encode(note) + b"\n")
            self._keys = keys


def digests_of(parts: Sequence[Part]) -> dict[trail.Key, str]:
    found: dict[trail.Key, str] = {}
    for part in parts:
        if part.name == trail.GENERATORS or not part.name.startswith("_"):
            try:
                found |= _digests_of_part(part)
            except InjectedFault:
                raise
            except Exception:
                found[part.name, ""] = trail.UNREADABLE
    return found


def _digests_of_part(part: Part) -> dict[trail.Key, str]:
    # A sum, since the order in a dict or a set may change from one process to the next.
    sums: Counter[trail.Key] = Counter()
    unreadable = set()
    depth = 1 if part.name == trail.GENERATORS else _KEY_DEPTH
    for named, path, value in _leaves(part.state(), (), (), depth):
        if not (key := _key_of(part.name, named, path)):
            continue
        try:
            sums[key] += _digest(value, (part.name, *path))
        except InjectedFault:
            raise
        except Exception:
            sums[key] += 0
            unreadable.add(key)
    return {
        key: trail.UNREADABLE if key in unreadable else f"{total % 2**64:016x}"
        for key, total in sums.items()
    }


def _key_of(part: str, named: tree.Path, path: tree.Path) -> trail.Key | None:
    """None for a value that is not compared.

    `Batches` keeps generators too, and any may be unseeded. Its loader's own go with the global
    ones, so the same rule holds for them. Its records of their earlier states are left out.
    """
    if part == trail.TRAINER and _is_incidental(path):
        return None
    match path:
        case (*_, "feed", "seeding" | "born", _):
            return None
        case (*_, "feed", "generators", name) | (*_, "feed", "workers", _, 0, name):
            if name not in _SEEDED_IN_WORKERS:
                return trail.GENERATORS, one_line(f"{part}.{name}")
    return part, one_line(".".join(map(str, named)))


def _is_incidental(path: tree.Path) -> bool:
    """A callback's `place` is its loader's position, which a resumed run records differently.
    Its `files` are those of the loggers, which each run has its own of.
    """
    return bool(path) and (path[0] in ("place", "files") or str(path[-1]).endswith(_TIMINGS))


def _leaves(
    value: Any, key: tree.Path, path: tree.Path, depth: int
) -> Iterator[tuple[tree.Path, tree.Path, Any]]:
    """Each value with its path, and with as much of that as is to be named if it differs."""
    if len(path) > tree.MAX_DEPTH:
        raise StateError("it holds itself")
    naming = len(key) == len(path) < depth
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _leaves(item, (*key, name) if naming else key, (*path, name), depth)
    elif isinstance(value, list | tuple) and not _SCALARS.issuperset(map(type, value)):
        naming &= len(path) < 2 and len(value) <= _NUMBERED_ITEMS
        for at, item in enumerate(value):
            yield from _leaves(item, (*key, at) if naming else key, (*path, at), depth)
    elif isinstance(value, set | frozenset) and value:
        yield from ((key, path, item) for item in value)
    else:
        yield key, path, {} if isinstance(value, Mapping) and not value else value


def _digest(value: Any, path: tree.Path) -> int:
    digest = hashlib.sha256(ascii(path).encode())
    encoded, tensors = tree.encode(value, path)
    for tensor in tensors:
        local = layout.local(tensor).detach()
        digest.update(f"{local.dtype}{list(local.shape)}".encode())
        if local.numel():
            data = bytearray(local.nbytes)
            torch.frombuffer(data, dtype=local.dtype).view(local.shape).copy_(local)
            digest.update(data)
    digest.update(encoded)
    return int.from_bytes(digest.digest()[:8], "big")


def _await_fault(may_go_on: Callable[[], bool]) -> None:
    for _ in range(round(config.AWAIT_FAULT_S / config.FLAG_POLL_S)):
        if may_go_on():
            return
        time.sleep(config.FLAG_POLL_S)
        flag.check()


def _read_orders(folder: Path) -> trail.Orders | None:
    try:
        return msgspec.json.decode((folder / trail.ORDERS_FILE).read_bytes(), type=trail.Orders)
    except (OSError, msgspec.DecodeError):
        return None  # The variable has outlived its drill.


@functools.cache
def _numbers(attempt: int) -> Iterator[int]:
    return itertools.count()


@functools.cache
def _marks(attempt: int) -> list[faults.Mark]:
    """Those not yet reached. The attempt's States share the list."""
    return faults.parse_marks(os.environ.get(faults.MARKS_VARIABLE, ""))
