"""A loader's position and all else that decides its batches, from epoch to epoch."""

import contextlib
import dataclasses
import functools
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

from regroup.core.errors import StateError
from regroup.state.data import samplers
from regroup.state.data.cursor import Cursor, Position, States, preserving, set_states, states_of
from regroup.state.data.workers import LoaderCopy
from regroup.state.parts import generators
from regroup.state.ranks import rank_and_size, say
from regroup.torch_compat import loader_state
from regroup.worker import identity


@dataclasses.dataclass
class _Known:
    """A loader can outlive a restart."""

    attributes: States  # Of its samplers, as this process first saw them.
    attempt: int  # In which it was last used.
    user: int  # The id of the ResumableLoader that used it then.


_known: dict[int, _Known] = {}
_say_once = functools.cache(say)


class ResumableLoader(Iterator[Any]):
    """`open` begins an epoch, or goes on with the one that was loaded. Then call `next`."""

    def __init__(self) -> None:
        self._saved: dict[str, Any] | None = None
        self._loader: Any = None
        self._copy: LoaderCopy | None = None  # None if skipping a batch means loading it.
        self._position: Position | None = None
        self._batches: Iterator[Any] | None = None
        self._source: Any = None
        self._restored = self._had_workers = False
        self._left_early = False  # The last epoch, so workers have drawn for batches not taken.
        self._own: dict[str, Any] = {}  # The generators that the loader can reach.
        self._samplers: list[Any] = []
        self._first: States = {}  # The samplers' attributes as first seen.
        self._before: States = {}  # The same when the epoch began.
        self._carried: States = {}  # Those that going through an epoch has changed.
        # A checksum of each generator and attribute as first seen; -1 if each epoch makes it anew.
        self._initial: dict[str, int] = {}

    @property
    def taken(self) -> int:
        return self._position.taken if self._position else 0

    @property
    def is_open(self) -> bool:
        return bool(self._saved["place"] if self._saved else self._position)

    @property
    def length(self) -> int | None:
        return samplers.length_of(self._source)

    @property
    def is_at_end(self) -> bool:
        """As far as its length says."""
        return self.taken == self.length

    def open(self, loader: Any) -> None:
        saved, self._saved = self._saved, None
        known = _known.get(id(loader))
        outlived = known is not None and known.attempt != identity.attempt()
        returned = known and known.user == id(self) and loader is not self._loader and not outlived
        if returned and self._loader is not None and samplers.may_have_state(loader):
            _say_once(
                "the loader changes from epoch to epoch, and only the last one's generators and"
                " samplers are kept; after a resume another's order may differ"
            )
        self._inspect(loader)
        self._position, self._batches, self._source = Position(), None, _source_of(loader)
        self._had_workers = bool(self._copy and self._copy.has_workers)
        if saved and (saved["rank"], saved["ranks"]) == rank_and_size():
            self._restore_samplers(saved, outlived)
        if saved and saved["place"]:
            self._resume_epoch(saved)
        if saved and samplers.has_persistent_workers(loader) and not self._knows_workers(saved):
            _say_once("random draws in this loader's persistent workers may differ after a resume")

    def close(self) -> None:
        if self._saved:  # The script has not come back to it in this epoch.
            self._saved["place"] = None
        if self._position:
            after = samplers.attributes(self._loader)
            moved = {name for name in after if after[name] != self._before.get(name)}
            self._carried = {name: after[name] for name in after.keys() & {*moved, *self._carried}}
            self._had_workers = bool(self._copy and self._copy.has_workers)
            self._left_early = not self.is_at_end
        self._position = self._batches = None

    def __next__(self) -> Any:
        if self._position is None:
            raise StateError(
                "state.batches takes one loader at a time, and another has begun since this one;"
                " give the other to State as regroup.Batches(loader), and call next on that"
            )
        if self._batches is None:
            self._batches = self._start(self._position)
        self._position.taken += 1  # Also for an error, after which a script may go on.
        try:
            return next(self._batches)
        except StopIteration:
            self._position.taken -= 1
            raise
        finally:
            self._position.orders.pop(self._position.taken - 1, None)

    def state_dict(self) -> dict[str, Any]:
        if self._saved or self._loader is None:
            return self._saved or {}
        rank, ranks = rank_and_size()
        began = {name: raw for name, raw in self._before.items() if raw != self._first.get(name)}
        return {
            "ranks": ranks,
            "rank": rank,
            "stride": samplers.stride(self._loader),
            "length": samplers.length_of(self._loader),
            "place": self._position and vars(self._position),
            "generators": states_of(self._own),
            "attributes": began if self._position else self._carried,
            "carried": tuple(self._carried),
            "born": self._initial,
            "workers": self._copy.workers if self._copy else {},
            "worker_count": getattr(self._loader, "num_workers", 0),
            "had_workers": self._had_workers,
            "left_early": self._left_early,
            "seeding": self._copy.sampler.seeding if self._copy else {},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """It takes effect at `open`, when the loader is known."""
        self._saved, self._restored = state or None, False
        self._left_early = state.get("left_early", False)
        self._position = self._batches = self._copy = self._loader = None
        self._own, self._samplers, self._carried, self._initial = {}, [], {}, {}

    def restore_generators(self, loader: Any) -> None:
        """Ahead of `open`, where the loader is known: the script may draw from them too."""
        saved = self._saved
        if saved and (saved["rank"], saved["ranks"]) == rank_and_size():
            set_states(generators.reachable(_roots(loader)), saved["generators"])
            self._restored = True

    def _inspect(self, loader: Any) -> None:
        known, old_samplers = self._own, self._samplers
        self._samplers = samplers.chain(loader)
        self._own = generators.reachable(_roots(loader))
        self._before = samplers.attributes(loader)
        self._first = _known.get(id(loader), _Known(self._before, 0, 0)).attributes
        with contextlib.suppress(TypeError):  # Such as a list, which has no state.
            if id(loader) not in _known:
                weakref.finalize(loader, _known.pop, id(loader), None)
            _known[id(loader)] = _Known(self._first, identity.attempt(), id(self))
        for name, raw in (states_of(self._own) | self._before).items():
            self._initial.setdefault(name, zlib.crc32(raw))
        # What the script makes anew for each epoch has nothing to carry over.
        renewed = {name for name in known if self._own.get(name) is not known[name]}
        for depth, (old, new) in enumerate(zip(old_samplers, self._samplers, strict=False)):
            if old is not new:
                renewed |= {name for name in self._initial if name.startswith(f"{depth}:")}
        self._initial |= dict.fromkeys(renewed, -1)
        lasting = self._copy and loader is self._loader and loader.persistent_workers
        if not lasting:
            self._copy = LoaderCopy(loader) if samplers.can_skip(loader) else None
        self._loader = loader

    def _knows_workers(self, saved: dict[str, Any]) -> bool:
        """Their generators are known again once each has given a batch."""
        behind = self._left_early and self.taken < saved["worker_count"]
        return self._copy is not None and not behind

    def _restore_samplers(self, saved: dict[str, Any], outlived: bool) -> None:
        states, attributes = saved["generators"], saved["attributes"]
        if saved["place"]:
            attributes = self._first | attributes
        else:  # The script has begun this epoch since, and what it has set up for that stays.
            now = states_of(self._own) | self._before
            crcs = {name: crc for name, crc in saved["born"].items() if crc != -1 and name in now}
            fit = {name for name in crcs if outlived or crcs[name] == zlib.crc32(now[name])}
            fit |= attributes.keys() - now.keys()
            states = {name: raw for name, raw in states.items() if name in fit}
            attributes = {name: raw for name, raw in attributes.items() if name in fit}
        changed = {name: raw for name, raw in attributes.items() if raw != self._before.get(name)}
        samplers.set_attributes(self._loader, changed)
        self._before = self._before | attributes
        self._initial = saved["born"]
        self._carried = {
            name: self._before[name] for name in saved["carried"] if name in self._before
        }
        set_states(self._own, {} if self._restored else states)
        lasting = saved["place"] or saved["had_workers"]
        if self._copy and lasting and saved["worker_count"] == self._loader.num_workers:
            self._copy.workers, self._copy.sampler.seeding = saved["workers"], saved["seeding"]
            self._had_workers = saved["had_workers"] and self._loader.persistent_workers

    def _resume_epoch(self, saved: dict[str, Any]) -> None:
        loader, old = self._loader, Position(**saved["place"])
        stride, length = samplers.stride(loader), samplers.length_of(loader)
        same = (saved["rank"], saved["ranks"], saved["stride"]) == (*rank_and_size(), stride)
        same &= samplers.is_indexed(loader) or saved["length"] == length  # Its stride may not tell.
        samples = (old.seen or 0) + old.taken * saved["stride"]
        if same:
            position = old
        elif samplers.can_split(loader):
            position = Position(seen=samples)
        elif old.seeds is not None:
            position = Position(samples // stride, seeds=old.seeds)
        else:
            position = Position(samples // stride)
            if saved["length"] and length is not None:
                position.taken = old.taken * length // saved["length"]
            say(
                "the number of ranks or the batch size has changed, and only a DistributedSampler"
                " can deal out the rest of an epoch anew; this epoch may repeat or miss samples"
            )
        if not same and None not in (saved["length"], length) and saved["length"] != length:
            say(
                f"an epoch now has {length} batches, not {saved['length']}; a schedule that counts"
                " steps will not end where it did"
            )
        if position.seen is not None:
            self._source = samplers.split_rest(loader, position.seen)
        elif position.seeds is not None:
            self._source = samplers.seeded(loader, *position.seeds)
        if not self._copy and self._source is not loader:
            self._source = loader_state.loader_with(loader, {"batch_sampler": self._source})
        self._position = position

    def _start(self, position: Position) -> Iterator[Any]:
        if self._copy and self._had_workers and not self._copy.has_workers:
            self._copy.start_workers(self._own)
        cursor = Cursor(self._source, self._own, position, loads=not self._copy)
        with preserving(cursor.generators() if cursor.replaying else {}):
            if self._copy:
                batches = self._copy.batches(cursor)
            else:  # What it has given before is loaded again, and dropped.
                cursor.start()
                cursor.skip_taken()
                batches = cursor
        cursor.end_replay()
        return batches


def _source_of(loader: Any) -> Any:
    return loader.batch_sampler if samplers.can_skip(loader) else loader


def _roots(loader: Any) -> dict[str, Any]:
    if not samplers.is_indexed(loader):
        return {"loader": loader}
    return {
        name: vars(loader)[name] for name in ("generator", "batch_sampler", "dataset", "collate_fn")
    }
