"""A State's parts together: encoding them, and finding their tensors."""

import contextlib
import operator
import sys
from collections.abc import Sequence

import torch

from regroup.core.errors import StateError
from regroup.core.text import error_line
from regroup.state.capture import copying, gpus, tree
from regroup.state.capture.baseline import Baseline, trained_in
from regroup.state.capture.frozen import Fingerprint
from regroup.state.capture.layout import Found, local
from regroup.state.parts.kinds import Part
from regroup.state.parts.modules import Module
from regroup.torch_compat import cuda, dtensors

_TENSOR = operator.itemgetter(0)


class Parts:
    """A State's parts, and how they were when its first loop began, as a restore will find them."""

    def __init__(self, parts: list[Part]) -> None:
        self.all = parts
        self.origins: tree.Origins | None = None
        self._modules: frozenset[str] | None = None
        self.baseline = Baseline()
        self.fingerprint: Fingerprint | None = None  # With frozen="omit".
        self.gpu = gpus.own(tensor for tensor, _ in self.encode()[1])

    def begin(self, omit_frozen: bool = False) -> None:
        for part in self.all:
            part.begin()
        self._modules = frozenset(sys.modules)
        self.origins = self._encode(None, [part for part in self.all if part.in_place])[2]
        if omit_frozen:
            cuda.drain()
            self.fingerprint = Fingerprint(self.all, self._found_so_far())

    def note_finite(self, anew: bool = True, known_finite: int = 0) -> str:
        """From now on, a check finds the trained tensors that are worse than they are now.

        Unless `anew`, a NaN that has come since the last call is still found. Returns the first
        tensor whose NaN will not be. If there are just `known_finite` of them, none is read.
        """
        found, baseline = self._found_so_far(), Baseline()
        if len(trained := trained_in(self.all, found)) == known_finite:
            baseline.assume_finite(trained)
        else:
            cuda.drain()
            baseline.note(trained, locals_of(found))
        unchecked = baseline.follow(Baseline() if anew else self.baseline)
        self.baseline = baseline
        return unchecked

    def _found_so_far(self) -> Found:
        """Without the parts that cannot be kept just now, which is for a snapshot to report."""
        with contextlib.suppress(StateError):
            return self._encode(self.origins, self.all)[1]
        found: list[tuple[torch.Tensor, tree.Path]] = []
        for part in self.all:
            with contextlib.suppress(StateError):
                found += self._encode(self.origins, [part])[1]
        return found

    def encode(self) -> tuple[dict[str, bytes], Found]:
        encoded, found, met = self._encode(self.origins, self.all)
        if self.origins is not None:
            self.origins = met  # What has left the state is not kept alive.
        return encoded, found

    def hides_gradients(self) -> bool:
        """Whether they accumulate gradients that a snapshot would miss."""
        groups = (group for model in self._models() for group in model.sharded_groups)
        hidden = any(part.hides_gradients() for part in self.all)
        return hidden or any(map(dtensors.holds_gradients, groups))

    def _models(self) -> list[Module]:
        return [part for part in self.all if isinstance(part, Module)]

    def tensors_of(self, part: Part) -> Found:
        return self._encode({}, [part])[1]

    def _encode(
        self, origins: tree.Origins | None, parts: Sequence[Part]
    ) -> tuple[dict[str, bytes], Found, tree.Origins]:
        found: list[tuple[torch.Tensor, tree.Path]] = []

        # Containers may share objects. Any other part gets objects of its own to load.
        of_containers, encoded = tree.Encoder(found, origins, self._modules), {}
        for part in parts:
            encoder = of_containers if part.in_place else tree.Encoder(found, {}, self._modules)
            try:
                encoded[part.name] = encoder.encode(part.to_encode(), (part.name,), part.in_place)
            except StateError:
                raise
            except Exception as error:
                raise StateError(f"{part.name} cannot be kept ({error_line(error)})") from error
        return encoded, found, of_containers.met


def locals_of(found: Found) -> list[torch.Tensor]:
    tensors = list(map(_TENSOR, found))
    if set(map(type, tensors)).issubset(copying.DENSE):
        return tensors
    return [t if type(t) in copying.DENSE else local(t) for t in tensors]
