"""`regroup.State`."""

import os
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from regroup.comm import replicas
from regroup.core.errors import StateError
from regroup.core.manifest import Sharing
from regroup.core.text import plain
from regroup.state import checkpoint, gpus
from regroup.state.alone import Alone
from regroup.state.capture import Capture
from regroup.state.parts import Generators, parts_of
from regroup.state.restore import Snapshot, restore
from regroup.state.supervised import Supervised
from regroup.worker import identity, probe


class State:
    """Keeps the last good step where it outlives the workers, and resumes from it.

    A part is anything with `state_dict` and `load_state_dict`, or a plain dict, which is restored
    in place. The random generators of Python, numpy and torch are always kept. Pass a model as it
    is trained, after wrapping it.
    """

    def __init__(self, **parts: Any) -> None:
        self._parts = parts_of(parts)
        self._attempt: int | None = None
        self._sink: Supervised | Alone
        self._step = 0
        for part in self._parts:
            try:
                part.state()
            except Exception as error:
                raise StateError(f"{part.name} cannot be kept: its state_dict fails") from error
        # Refuse now what could not be kept later.
        _, tensors = Capture(self._parts, Sharing(*_place()), None).survey(0)
        self._gpu = gpus.own(tensors)
        self._parts.append(Generators("_generators", self._gpu))  # Last: loading may draw numbers.

    def steps(
        self,
        stop: int,
        every: int | None = None,
        directory: str | os.PathLike[str] | None = None,
        *,
        save_every: int | None = None,
        keep: int = 3,
    ) -> Iterator[int]:
        """Restore, then yield the steps below `stop` that are still to do.

        A step is done when the loop asks for the next. `every` is the steps between snapshots; by
        default, what costs under 2% of the time. With `directory`, the last `keep` checkpoints are
        kept there, written every `save_every` steps or by default as time goes by, and at the end.
        """
        check_counts(every=every, save_every=save_every, keep=keep, stop=stop)
        folder = None if directory is None else Path(directory).absolute()
        return self._run(int(stop), every, folder, save_every, keep)

    def _run(
        self,
        stop: int,
        every: int | None,
        directory: Path | None,
        save_every: int | None,
        keep: int,
    ) -> Generator[int, bool | None, None]:
        fresh = self._attempt != identity.attempt()
        if fresh:
            if supervisor := probe.current():
                self._sink = Supervised(supervisor, self._parts, self._gpu)
            else:
                self._sink = Alone(self._parts, *_place(), self._gpu)
        sink = self._sink
        try:
            in_memory = sink.open(every, directory, save_every, keep)
            if fresh:
                self._step = self._resume(in_memory, directory)
                self._attempt = identity.attempt()
                sink.begin(self._step, in_memory is not None)
            del in_memory
            while self._step < stop:
                if (yield self._step):  # Sent by a callback, which learns of the end only then.
                    stop = self._step + 1
                self._step += 1
                sink.step_done(self._step, last=self._step == stop)
        finally:
            sink.close()

    def _resume(self, in_memory: Snapshot | None, directory: Path | None) -> int:
        rank, ranks = _place()
        on_disk = checkpoint.newest(directory, _say) if directory and not in_memory else None
        folder, snapshot = on_disk or (None, in_memory)
        if snapshot is None:
            return 0
        try:
            lost = restore(self._parts, snapshot, rank, ranks, self._gpu)
        except StateError as error:
            raise StateError(
                f"cannot resume from {folder or 'memory'}: {error}"
            ) from error.__cause__
        if folder or snapshot.world_size != ranks:
            _say(f"resuming from {folder or f'step {snapshot.step} in memory'}")
        if snapshot.world_size != ranks:
            names = ", ".join("the random generators" if name[0] == "_" else name for name in lost)
            _say(
                f"it is of {snapshot.world_size} ranks, not {ranks}. Any shards were resharded, and"
                f" other state is rank 0's. Per-rank state that could not be kept: {names}"
            )
        return snapshot.step


def check_counts(**counts: Any) -> None:
    for name, count in counts.items():
        least = int(name != "stop")
        optional = count is None and name.endswith("every")
        if not optional and not (hasattr(count, "__index__") and count >= least):
            raise ValueError(f"{name} must be a whole number, {least} or more, not {count!r}")


def _place() -> tuple[int, int]:
    launched = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    return launched if probe.current() else replicas.place() or launched


def _say(text: str) -> None:
    if _place()[0] == 0:
        print(f"regroup: {plain(text)}", file=sys.stderr)
