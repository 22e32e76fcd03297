"""A loader's place and all else that decides its batches, from epoch to epoch."""

import contextlib
import dataclasses
import functools
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

from regroup.state.data import draws, epoch, samplers
from regroup.state.data.draws import Draws, States
from regroup.state.data.epoch import Indexed, Indices, Place
from regroup.state.data.loader_workers import WorkerHooks
from regroup.state.parts import generators
from regroup.state.voice import place as rank_and_size
from regroup.state.voice import say
from regroup.torch_compat import replicas
from regroup.worker import identity


@dataclasses.dataclass
class _Known:
    """A loader can outlive a restart."""

    attributes: States  # Of its samplers, as this process first saw them.
    attempt: int  # In which it was last used.
    feed: int  # By which.


_known: dict[int, _Known] = {}
_say_once = functools.cache(say)


class Feed:
    """`open` begins an epoch, or goes on with the one that was loaded. Then call `next`."""

    def __init__(self) -> None:
        self._saved: dict[str, Any] | None = None
        self._loader: Any = None
        self._indexed: Indexed | None = None
        self._place: Place | None = None
        self._batches: Iterator[Any] | None = None
        self._source: Any = None
        self._skip = 0
        self._resumed = self._restored = self._had_workers = False
        self._own: dict[str, Any] = {}  # Generators.
        self._holders: list[Any] = []
        self._first: States = {}
        self._before: States = {}  # The samplers' attributes when the epoch began.
        self._carried: States = {}  # Those that going through an epoch has changed.
        self._born: dict[str, int] = {}  # A checksum of each of both as first seen, or -1.

    @property
    def taken(self) -> int:
        return self._place.taken if self._place else 0

    @property
    def is_open(self) -> bool:
        return bool(self._saved["place"] if self._saved else self._place)

    @property
    def length(self) -> int | None:
        return _length(self._source)

    @property
    def is_at_end(self) -> bool:
        """As far as its length says."""
        return self.taken == self.length

    def open(self, loader: Any) -> None:
        saved, self._saved = self._saved, None
        known = _known.get(id(loader))
        outlived = known is not None and known.attempt != identity.attempt()
        returned = known and known.feed == id(self) and loader is not self._loader and not outlived
        if returned and self._loader is not None and samplers.may_have_state(loader):
            _say_once(
                "the loader changes from epoch to epoch, and only the last one's generators and"
                " samplers are kept; after a resume another's order may differ"
            )
        self._meet(loader)
        self._place, self._batches, self._source = Place(), None, _source_of(loader)
        self._skip, self._resumed = 0, False
        self._had_workers = bool(self._indexed and self._indexed.has_workers)
        if saved and (saved["rank"], saved["ranks"]) == rank_and_size():
            self._take_over(saved, outlived)
        if saved and saved["place"]:
            self._go_on(saved)

    def close(self) -> None:
        if self._saved:  # The script has not come back to it in this epoch.
            self._saved["place"] = None
        if self._place:
            after = samplers.attributes(self._loader)
            moved = {name for name in after if after[name] != self._before.get(name)}
            self._carried = {name: after[name] for name in after.keys() & {*moved, *self._carried}}
            self._had_workers = bool(self._indexed and self._indexed.has_workers)
        self._place = self._batches = None

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> Any:
        assert self._place
        if self._batches is None:
            self._batches = self._start(self._place)
        self._place.taken += 1  # Also for an error, after which a script may go on.
        try:
            return next(self._batches)
        except StopIteration:
            self._place.taken -= 1
            raise
        finally:
            self._place.orders.pop(self._place.taken - 1, None)

    def state_dict(self) -> dict[str, Any]:
        if self._saved or self._loader is None:
            return self._saved or {}
        rank, ranks = rank_and_size()
        began = {name: raw for name, raw in self._before.items() if raw != self._first.get(name)}
        indexed = self._indexed
        return {
            "ranks": ranks,
            "rank": rank,
            "stride": samplers.stride(self._loader),
            "length": _length(self._loader),
            "place": self._place and vars(self._place),
            "generators": draws.states_of(self._own),
            "attributes": began if self._place else self._carried,
            "carried": tuple(self._carried),
            "born": self._born,
            "workers": indexed.workers if indexed else {},
            "worker_count": getattr(self._loader, "num_workers", 0),
            "had_workers": self._had_workers,
            "seeding": indexed.indices.seeding if indexed else {},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """It takes effect at `open`, when the loader is known."""
        self._saved, self._restored = state or None, False
        self._place = self._batches = self._indexed = self._loader = None
        self._own, self._holders, self._carried, self._born = {}, [], {}, {}

    def restore_generators(self, loader: Any) -> None:
        """Ahead of `open`, where the loader is known: the script may draw from them too."""
        saved = self._saved
        if saved and (saved["rank"], saved["ranks"]) == rank_and_size():
            draws.set_states(generators.reachable(_roots(loader)), saved["generators"])
            self._restored = True

    def _meet(self, loader: Any) -> None:
        known, holders = self._own, self._holders
        self._holders = samplers.chain(loader)
        self._own = generators.reachable(_roots(loader))
        self._before = samplers.attributes(loader)
        self._first = _known.get(id(loader), _Known(self._before, 0, 0)).attributes
        with contextlib.suppress(TypeError):  # Such as a list, which has no state.
            if id(loader) not in _known:
                weakref.finalize(loader, _known.pop, id(loader), None)
            _known[id(loader)] = _Known(self._first, identity.attempt(), id(self))
        for name, raw in (draws.states_of(self._own) | self._before).items():
            self._born.setdefault(name, zlib.crc32(raw))
        # What the script makes anew for each epoch has nothing to carry over.
        renewed = {name for name in known if self._own.get(name) is not known[name]}
        for place, (old, new) in enumerate(zip(holders, self._holders, strict=False)):
            renewed |= {
                name for name in self._born if name.startswith(f"{place}:") and old is not new
            }
        self._born |= dict.fromkeys(renewed, -1)
        lasting = self._indexed and loader is self._loader and loader.persistent_workers
        if not lasting:
            self._indexed = _indexed(loader) if samplers.can_skip(loader) else None
        self._loader = loader

    def _take_over(self, saved: dict[str, Any], outlived: bool) -> None:
        states, attributes = saved["generators"], saved["attributes"]
        if saved["place"]:
            attributes = self._first | attributes
        else:  # The script has begun this epoch since, and what it has set up for that stays.
            now = draws.states_of(self._own) | self._before
            born = {name: crc for name, crc in saved["born"].items() if crc != -1 and name in now}
            fit = {name for name in born if outlived or born[name] == zlib.crc32(now[name])}
            fit |= attributes.keys() - now.keys()
            states = {name: raw for name, raw in states.items() if name in fit}
            attributes = {name: raw for name, raw in attributes.items() if name in fit}
        changed = {name: raw for name, raw in attributes.items() if raw != self._before.get(name)}
        samplers.set_attributes(self._loader, changed)
        self._before = self._before | attributes
        self._born = saved["born"]
        self._carried = {
            name: self._before[name] for name in saved["carried"] if name in self._before
        }
        draws.set_states(self._own, {} if self._restored else states)
        lasting = saved["place"] or saved["had_workers"]
        if self._indexed and lasting and saved["worker_count"] == self._loader.num_workers:
            self._indexed.workers, self._indexed.indices.seeding = (
                saved["workers"],
                saved["seeding"],
            )
            self._had_workers = saved["had_workers"] and self._loader.persistent_workers

    def _go_on(self, saved: dict[str, Any]) -> None:
        loader, old = self._loader, Place(**saved["place"])
        stride, length = samplers.stride(loader), _length(loader)
        same = (saved["rank"], saved["ranks"], saved["stride"]) == (*rank_and_size(), stride)
        samples = (old.seen or 0) + old.taken * saved["stride"]
        if same:
            place = old
        elif samplers.can_deal(loader):
            place = Place(seen=samples)
        elif old.seeds is not None:
            place = Place(samples // stride, seeds=old.seeds)
        else:
            place = Place(samples // stride)
            if saved["length"] and length is not None:
                place.taken = old.taken * length // saved["length"]
            say(
                "the number of ranks or the batch size has changed, and only a DistributedSampler"
                " can deal out the rest of an epoch anew; this epoch may repeat or miss samples"
            )
        if not same and None not in (saved["length"], length) and saved["length"] != length:
            say(
                f"an epoch now has {length} batches, not {saved['length']}; a schedule that counts"
                " steps will not end where it did"
            )
        if place.seen is not None:
            self._source = samplers.deal(loader, place.seen)
        elif place.seeds is not None:
            self._source = samplers.seeded(loader, place.seeds[1:], place.seeds[0], 0)
        if not self._indexed and self._source is not loader:
            self._source = replicas.loader_with(loader, {"batch_sampler": self._source})
        if not self._indexed and getattr(loader, "persistent_workers", False):
            _say_once("random draws in this loader's persistent workers may differ after a resume")
        self._place, self._skip, self._resumed = place, place.taken, same and place.begun

    def _start(self, place: Place) -> Iterator[Any]:
        noting, indexed = Draws(self._own, place.noted), self._indexed
        if indexed and self._had_workers and not indexed.has_workers:
            indexed.start_workers(Draws(self._own, {}))
        noting.replaying, place.begun = self._resumed, True
        now = draws.states_of(noting.generators())
        if indexed:
            batches = indexed.batches(self._source, place, noting, self._skip)
        else:
            batches = epoch.streamed(self._source, noting, self._skip)
        if self._resumed:
            draws.set_states(noting.generators(), now)
        noting.replaying = False
        if indexed and indexed.indices.differs:
            say(
                "the sampler does not give this epoch's order again, so the epoch will repeat and"
                " miss samples. Has the data changed, or is its generator made with no seed?"
            )
        return batches


def _indexed(loader: Any) -> Indexed:
    indices, hooks = Indices(), WorkerHooks(loader.worker_init_fn, loader.collate_fn)
    changes: dict[str, Any] = {"batch_sampler": indices, "in_order": True}
    if loader.num_workers:
        changes |= {"collate_fn": hooks.collate, "worker_init_fn": hooks.init}
    return Indexed(loader, replicas.loader_with(loader, changes), indices, hooks)


def _source_of(loader: Any) -> Any:
    return loader.batch_sampler if samplers.can_skip(loader) else loader


def _roots(loader: Any) -> dict[str, Any]:
    if not samplers.is_indexed(loader):
        return {"loader": loader}
    return {
        name: vars(loader)[name] for name in ("generator", "batch_sampler", "dataset", "collate_fn")
    }


def _length(thing: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(thing)
    return None
