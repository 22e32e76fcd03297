"""From the parts to this rank's share of a snapshot."""

import functools
import gc
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import torch
from msgspec.structs import replace

from regroup.core.overlap import Overlap
from regroup.core.snapshot.manifest import FORMAT, PLAIN_FORMAT, Manifest, Piece, Sharing
from regroup.core.wire.snapshots import Footprint, Nonfinite, SnapshotName
from regroup.process import memory
from regroup.state.capture import copying, deferring
from regroup.state.capture.baseline import Trained, trained_in
from regroup.state.capture.checking import Check
from regroup.state.capture.checksums import Checksums
from regroup.state.capture.copying import Buffer, Copier
from regroup.state.capture.deferring import Deferrable, Later, Rest
from regroup.state.capture.frozen import frozen_in
from regroup.state.capture.frozen_buffer import FrozenBuffer
from regroup.state.capture.layout import Found, Layout, form_of
from regroup.state.capture.parts import Parts, locals_of
from regroup.state.parts.modules import Module
from regroup.torch_compat import cuda, ddp, spoiled, world
from regroup.torch_compat.forms import Forms

_ROOM = 1 << 16  # So that a manifest that grows a little needs no new mapping.
_PATH = operator.itemgetter(1)
_NONE = frozenset[int]()


class _Addresses:
    """Shows quickly that this rank's `tensors` are the same as before, and where they were."""

    def __init__(self, found: Found, tensors: list[torch.Tensor]) -> None:
        self._paths, self._forms = list(map(_PATH, found)), Forms(tensors)
        self._addresses = list(map(torch.Tensor.data_ptr, tensors))

    def match(self, found: Found, tensors: list[torch.Tensor]) -> bool:
        return (
            list(map(_PATH, found)) == self._paths
            and list(map(torch.Tensor.data_ptr, tensors)) == self._addresses
            and self._forms.match(tensors)
        )


class Taken(NamedTuple):
    footprint: Footprint
    checksums: dict[str, int]
    thorough: bool  # There is one for each tensor, and it is of all its bytes.
    nonfinite: Nonfinite | None = None


class _Copiers(NamedTuple):
    made_for: object
    now: Copier
    later: Copier


class Capture:
    def __init__(
        self, parts: Parts, sharing: Sharing | None, frozen: FrozenBuffer | None = None
    ) -> None:
        """With no `sharing`, the rank keeps all that it has; with no `frozen`, in one buffer."""
        self._frozen = frozen
        self._manifest: Manifest | None = None  # What stays the same with the layout.
        self._parts = parts
        self._sharing = sharing
        self._unequal: set[str] = set()
        self._addresses: _Addresses | None = None
        self._located: object = None
        self._form: object = None
        self._layout: Layout
        self._checksums: Checksums
        self._replicated_forms: object = None
        self._checked: object = None  # The tensors of the last full comparison.
        self._trained: list[Trained] = []
        self._check: Check | None = None
        self._deferrable: Deferrable | None = None
        self._moves = Counter[str]()
        self._copiers: dict[int, _Copiers] = {}  # By the id of the buffer, which each keeps alive.

    def keep_apart(self, keys: Sequence[str]) -> None:
        """The ranks have been found to differ in these."""
        self._unequal.update(keys)
        self._addresses = self._form = None

    def survey(self) -> tuple[dict[str, bytes], list[torch.Tensor]]:
        """StateError for what cannot be kept. The layout is worked out only when it has to be."""
        # It makes a few objects for each tensor and drops them; collections would add a third.
        collecting = gc.isenabled()
        try:
            gc.disable()
            return self._survey()
        finally:
            if collecting:
                gc.enable()

    def _survey(self) -> tuple[dict[str, bytes], list[torch.Tensor]]:
        encoded, found = self._parts.encode()
        tensors = locals_of(found)
        if self._addresses and self._addresses.match(found, tensors):
            return encoded, tensors
        self._addresses = None
        if form_of(found) != self._form:
            self._form = None
            for part in self._parts.all:
                part.note_form()
            encoded, found = self._parts.encode()
            tensors = locals_of(found)
            self._lay_out(found)
            self._form = form_of(found)
        self._addresses = _Addresses(found, tensors)
        return encoded, tensors

    def take(
        self,
        step: int,
        epoch: int,
        buffer_for: Callable[[int, int], Buffer],
        thorough: bool = False,
        check: bool = False,
    ) -> Taken:
        """`buffer_for(needed, wanted)` gives memory of at least the first size.

        It waits for the step's device work, and raises if that has failed or an abort may have cut
        it short. With `check` it looks for a tensor that is worse than at `note_finite`; the buffer
        is filled whatever it finds.
        """
        return self.begin(step, epoch, buffer_for, thorough, check=check)[0]

    def begin(
        self,
        step: int,
        epoch: int,
        buffer_for: Callable[[int, int], Buffer],
        thorough: bool = False,
        name: SnapshotName | None = None,
        check: bool = False,
        overlap: Overlap | None = None,
    ) -> tuple[Taken, Rest | None]:
        """`take`, but with an `overlap` it may leave a rest, without which there is no snapshot."""
        cuda.drain()
        encoded, tensors = self.survey()
        while self._has_thawed(tensors):
            self._addresses = self._form = None
            encoded, tensors = self.survey()
        layout = self._layout
        apart = self._frozen.keep(layout.frozen, tensors) if self._frozen else []
        self._manifest = self._manifest or _manifest_of(self._parts, layout, apart)
        manifest = msgspec.msgpack.encode(
            replace(self._manifest, step=step, parts=encoded, epoch=epoch, name=name)
        )
        needed = layout.size + len(manifest)
        buffer = buffer_for(needed, needed + len(manifest) + _ROOM)
        memory.clear_manifest(buffer)
        with torch.no_grad():
            later = self._can_defer(tensors).choose(tensors, overlap) if overlap else Later()
            looking = self._begin_check(tensors) if check else None
            watched = looking.while_copying if looking else _NONE
            copiers = self._copiers_for(buffer, tensors, watched, later)
            copies_are_finite = copiers.now.copy(tensors, self._addresses)
            for side in later.sides:
                side.note(tensors)
        kept_once = [tensors[one.number] for one in layout.replicated]
        thorough = thorough or (bool(kept_once) and self._checked is not layout.replicated)
        self._checked = layout.replicated
        sums = self._checksums
        if self._located is not self._addresses:
            sums.locate(kept_once)
            self._located = self._addresses
        checksums = sums.of_each(kept_once, step) if thorough else sums.of_samples(kept_once)
        cuda.drain()
        spoiled.check()
        nonfinite = None
        if looking:
            compared = (one.number for one in layout.replicated) if thorough else sums.read_whole
            nonfinite = looking.verdict(tensors, copies_are_finite, compared)
            if nonfinite and thorough:
                nonfinite = replace(nonfinite, sampled=False)
        footprint = layout.footprint(len(manifest), any(part.fixed for part in self._parts.all))
        taken = Taken(footprint, checksums, thorough, nonfinite)
        seal = functools.partial(memory.put_manifest, buffer, layout.size, manifest, layout.regions)
        if not (later.on_cpu or later.sides):
            seal()
            return taken, None
        deferrable = self._can_defer(tensors)
        with torch.no_grad():
            return taken, Rest(deferrable, later, tensors, buffer, copiers.later, looking, seal)

    def _has_thawed(self, tensors: list[torch.Tensor]) -> bool:
        """Whether a weight that was not to be copied has changed."""
        layout, fingerprint = self._layout, self._parts.fingerprint
        if fingerprint and fingerprint.drop_changed(layout.infos, tensors):
            return True
        return self._frozen is not None and self._frozen.note_changes(layout.frozen, tensors)

    def _can_defer(self, tensors: list[torch.Tensor]) -> Deferrable:
        if self._deferrable is None:
            trained = {one.number for one in self._trained}
            self._deferrable = Deferrable(self._layout, trained, tensors, self._moves)
        return self._deferrable

    def _begin_check(self, tensors: list[torch.Tensor]) -> Check:
        if self._check is None or self._check.baseline is not self._parts.baseline:
            self._check = Check(self._layout, self._trained, self._parts.baseline, tensors)
        self._check.begin(tensors, self._addresses)
        return self._check

    def _copiers_for(
        self, buffer: Buffer, tensors: list[torch.Tensor], watched: frozenset[int], later: Later
    ) -> _Copiers:
        copiers = self._copiers.pop(id(buffer), None)
        if copiers is None or copiers.made_for != (watched, later):
            layout, now = self._layout, set(range(len(tensors))) - later.numbers
            copiers = _Copiers(
                (watched, later),
                Copier(layout, buffer, tensors, now, watched, copying.CHUNK),
                Copier(layout, buffer, tensors, later.on_cpu, watched, deferring.CHUNK),
            )
        self._copiers = dict(list(self._copiers.items())[-1:]) | {id(buffer): copiers}
        return copiers

    def _lay_out(self, found: Found) -> None:
        parts, sharing = self._parts.all, self._sharing or Sharing()
        wrappers = (part.wrapper for part in parts if isinstance(part, Module) and part.wrapper)
        parameters = {id(p) for wrapper in wrappers for p in ddp.replicated(wrapper)}
        candidates = {id(tensor) for part in parts for tensor in part.candidates(parameters)}
        trained, frozen = trained_in(parts, found), frozen_in(parts, found)
        omitted = self._parts.fingerprint.omitted(frozen, found) if self._parts.fingerprint else {}
        apart = {
            at for at, key in frozen.items() if self._frozen and key not in self._frozen.changed
        } - omitted.keys()
        unequal = self._unequal if self._sharing else None
        together = {one.number for one in trained}
        layout = Layout(found, candidates, unequal, sharing, together, apart, omitted)
        self._trained = [one for one in trained if one.number not in layout.unchanging]
        if world.place() in (None, (0, 1)):
            layout.replicated = []
        # Another rank's layout may not have changed with this one, and they have to check alike.
        forms = [(one.key, one.among, layout.infos[one.number].shape) for one in layout.replicated]
        if self._checked is not None and forms == self._replicated_forms:
            self._checked = layout.replicated
        else:
            self._checksums = Checksums(layout.replicated, sharing.of)
        self._layout, self._replicated_forms, self._copiers = layout, forms, {}
        self._check = self._deferrable = self._manifest = None


def _manifest_of(parts: Parts, layout: Layout, frozen: Sequence[Piece]) -> Manifest:
    """Most of it is encoded here, once for the layout."""
    held = layout.pieces + list(zip(frozen, (one.copy for one in layout.frozen), strict=True))
    pieces = tuple(piece for piece, copy in held if not copy)
    copies = tuple(piece for piece, copy in held if copy)
    containers = tuple(part.name for part in parts.all if part.in_place)
    fixed: dict[str, object] = {"tensors": layout.infos, "pieces": pieces, "copies": copies}
    fixed["twins"] = list(layout.twins.items())
    raw: dict[str, Any] = {k: msgspec.Raw(msgspec.msgpack.encode(v)) for k, v in fixed.items()}
    omits = parts.fingerprint is not None
    version = FORMAT if omits or any(info.frozen for info in layout.infos) else PLAIN_FORMAT
    return Manifest(0, {}, gpu=parts.gpu, format=version, containers=containers, omits=omits, **raw)
