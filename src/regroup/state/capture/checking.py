"""What a rank looks at in a snapshot, to find a trained tensor that has stopped being finite.

On a GPU it is all of them. On a CPU it is all that the rank copies, so that the ranks together
miss nothing. Of the replicated rest it is enough to tell, mostly, whether ranks differ: all if that
is little, and else a sample of each tensor and whatever the checksums have read whole.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch

from regroup.core.wire.snapshots import Nonfinite
from regroup.state.capture import checksums, finite
from regroup.state.capture.baseline import Baseline, Trained
from regroup.state.capture.copying import Tensors
from regroup.state.capture.finite import Grade
from regroup.state.capture.layout import Layout

ALWAYS_ALL = 1 << 18  # Bytes of replicated tensors.


class Check:
    """For one layout and one baseline. In each snapshot call `begin`, copy, and call `verdict`."""

    def __init__(
        self,
        layout: Layout,
        trained: Sequence[Trained],
        baseline: Baseline,
        tensors: Sequence[torch.Tensor],
    ) -> None:
        baseline.admit(trained, tensors)
        self.baseline = baseline
        self._trained = [one for one in trained if baseline.of(one) < Grade.NAN]
        # A tensor that is there under two keys is copied under the first.
        numbers = {info.key: number for number, info in enumerate(layout.infos)}
        self._kept_as = [numbers[info.same_as or info.key] for info in layout.infos]
        self._on_gpu = [one for one in self._trained if not tensors[one.number].is_cpu]
        on_cpu = [one for one in self._trained if tensors[one.number].is_cpu]
        self._with_infinities = [one for one in on_cpu if baseline.of(one) is Grade.INFINITE]
        self.while_copying = frozenset(
            self._kept_as[one.number] for one in on_cpu if baseline.of(one) is Grade.FINITE
        )
        replicated = [one for one in layout.replicated if one.number in self.while_copying]
        sizes: Counter[str] = Counter()
        for one in replicated:
            sizes[one.among] += tensors[one.number].nbytes
        self._sampled = {one.number for one in replicated if sizes[one.among] > ALWAYS_ALL}
        copied = {at for at, rows in layout.sources if rows is None}
        self._elsewhere = {one.number for one in replicated} - copied
        self._addresses: object = None
        self._views: dict[torch.dtype, list[memoryview]] = {}
        self._unreadable: set[int] = set()
        self._sums = finite.Sums(())

    def begin(self, tensors: Sequence[torch.Tensor], addresses: object) -> None:
        """Queues the GPUs' work. `addresses` is another object whenever tensors may have moved."""
        self._sums = finite.Sums([tensors[one.number] for one in self._on_gpu])
        if addresses is self._addresses:
            return
        self._addresses, self._views, self._unreadable = addresses, defaultdict(list), set()
        for at in sorted(self._elsewhere):
            if (view := checksums.memory_of(tensors[at])) is None:
                self._unreadable.add(at)
            else:
                part = checksums.sample_of(view) if at in self._sampled else view
                self._views[tensors[at].dtype].append(part)

    def verdict(
        self, tensors: Sequence[torch.Tensor], copies_are_finite: bool, compared: Iterable[int]
    ) -> Nonfinite | None:
        """Once the GPUs are drained. `compared` are the tensors that checksums have read whole."""
        whole = self._unreadable | (self._elsewhere & self._sampled).intersection(compared)
        doubts = self._sums.doubts(wait=False).items()
        if (
            copies_are_finite
            and all(grade <= self.baseline.of(self._on_gpu[at]) for at, grade in doubts)
            and all(map(finite.is_finite, self._joined_views()))
            and not any(finite.grades([tensors[at] for at in whole]))
            and self._first_worse(self._with_infinities, tensors) is None
        ):
            return None
        return self._first_worse(self._trained, tensors)

    def first_worse_of(self, tensors: Mapping[int, torch.Tensor]) -> Nonfinite | None:
        """Of those that were copied after the verdict."""
        kept = (one._replace(number=self._kept_as[one.number]) for one in self._trained)
        return self._first_worse([one for one in kept if one.number in tensors], tensors)

    def _joined_views(self) -> Iterable[torch.Tensor]:
        for dtype, views in self._views.items():
            yield torch.frombuffer(bytearray().join(views), dtype=dtype)

    def _first_worse(self, trained: Sequence[Trained], tensors: Tensors) -> Nonfinite | None:
        grades = finite.grades([tensors[one.number] for one in trained])
        for one, grade in zip(trained, grades, strict=True):
            if grade > self.baseline.of(one):
                sampled = self._kept_as[one.number] in self._sampled
                return Nonfinite(one.key, grade is Grade.NAN, sampled)
        return None
