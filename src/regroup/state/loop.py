"""`regroup.State`."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from regroup.comm import replicas
from regroup.core.errors import StateError
from regroup.core.text import plain
from regroup.state import checkpoint
from regroup.state.alone import Alone
from regroup.state.capture import Capture
from regroup.state.parts import parts_of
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
        Capture(self._parts, *_place()).survey(0)  # Refuse now what could not be kept later.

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
        counts = {"every": every, "save_every": save_every, "keep": keep, "stop": stop}
        for name, count in counts.items():
            least = int(name != "stop")
            optional = count is None and name.endswith("every")
            if not optional and not (hasattr(count, "__index__") and count >= least):  # type: ignore[operator]
                raise ValueError(f"{name} must be a whole number, {least} or more, not {count!r}")
        folder = None if directory is None else Path(directory).absolute()
        return self._run(int(stop), every, folder, save_every, keep)

    def _run(
        self,
        stop: int,
        every: int | None,
        directory: Path | None,
        save_every: int | None,
        keep: int,
    ) -> Iterator[int]:
        fresh = self._attempt != identity.attempt()
        if fresh:
            capture, supervisor = Capture(self._parts, *_place()), probe.current()
            self._sink = (
                Supervised(supervisor, capture) if supervisor else Alone(capture, *_place())
            )
        sink = self._sink
        try:
            in_memory = sink.open(every, directory, save_every, keep)
            if fresh:
                self._step = self._resume(in_memory, directory)
                self._attempt = identity.attempt()
                if in_memory is None:
                    sink.begin(self._step)
            del in_memory
            while self._step < stop:
                yield self._step
                self._step += 1
                sink.step_done(self._step, last=self._step == stop)
        finally:
            sink.close()

    def _resume(self, in_memory: Snapshot | None, directory: Path | None) -> int:
        rank, ranks = _place()
        if in_memory:
            restore(self._parts, in_memory, rank, ranks)
            return in_memory.manifests[0].step
        found = checkpoint.newest(directory, _say) if directory else None
        if found is None:
            return 0
        folder, snapshot = found
        try:
            lost = restore(self._parts, snapshot, rank, ranks)
        except StateError as error:
            raise StateError(f"cannot resume from {folder}: {error}") from None
        _say(f"resuming from {folder}")
        if len(snapshot.manifests) != ranks:
            names = ", ".join("the random generators" if name[0] == "_" else name for name in lost)
            _say(
                f"it is of {len(snapshot.manifests)} ranks, not {ranks}. Shards were resharded, and"
                f" other state is rank 0's. Per-rank state that could not be kept: {names}"
            )
        return snapshot.manifests[0].step


def _place() -> tuple[int, int]:
    launched = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    return launched if probe.current() else replicas.place() or launched


def _say(text: str) -> None:
    if _place()[0] == 0:
        print(f"regroup: {plain(text)}", file=sys.stderr)
