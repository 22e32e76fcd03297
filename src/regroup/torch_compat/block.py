"""`regroup.process_group`: a default group whose teardown cannot hang."""

import contextlib
import inspect
import threading
from datetime import timedelta
from types import TracebackType
from typing import Any

import torch.distributed as dist

from regroup.core.diagnosis.evidence import nature_of
from regroup.core.errors import Aborted
from regroup.torch_compat import flag, groups, stores
from regroup.torch_compat.notes import notes
from regroup.torch_compat.waiting import to_seconds

_MAX_TIMEOUT_S = 10 * 365 * 86400
_open = threading.Lock()


class process_group:
    """A context manager that takes the arguments of `init_process_group`.

    On success it destroys the groups as torch does. On any exception it aborts each of them, runs
    nothing collective, and lets the exception out. Either way another block can follow.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._arguments = inspect.signature(dist.init_process_group).bind(*args, **kwargs).arguments
        timeout = self._arguments.get("timeout")
        if timeout is not None:
            if not 0 < to_seconds(timeout) < _MAX_TIMEOUT_S:
                raise ValueError(f"timeout must be above 0 and under ten years, not {timeout}")
            self._arguments["timeout"] = timedelta(seconds=to_seconds(timeout))
        _check_backend(self._arguments.get("backend"))

    def __enter__(self) -> dist.ProcessGroup:
        if not _open.acquire(blocking=False):
            raise RuntimeError(
                "process_group blocks cannot be nested; inside one, make more groups with new_group"
            )
        with contextlib.ExitStack() as stack:
            stack.callback(_open.release)
            if dist.is_initialized():
                raise RuntimeError(
                    "a process group exists already; process_group takes the place of"
                    " init_process_group, so remove that call or destroy its group first"
                )
            flag.renew()
            stack.enter_context(stores.fresh_keys())
            stack.push(finish)
            dist.init_process_group(**self._arguments)
            self._stack = stack.pop_all()
        world: Any = dist.group.WORLD
        return world  # type: ignore[no-any-return]

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._stack.__exit__(kind, error, trace)


def finish(
    kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
) -> None:
    """End every group in the way that suits how the work ended."""
    current = flag.abort_flag()
    aborted = current.is_set()
    if error is None and not aborted:
        groups.destroy()
        return
    groups.tear_down(f"{type(error).__name__} was raised", abort_work=not notes.supervised)
    # An abort reaches a collective as a broken connection, and may not reach the work at all.
    cut_off = error is not None and nature_of(error) in ("lost-contact", "timed-out")
    if aborted and (cut_off or error is None):
        raise Aborted(current.reason) from error


def _check_backend(backend: Any) -> None:
    for part in str(backend or "undefined").lower().split(","):
        name = part.rpartition(":")[2].strip()
        if name == "undefined":
            continue
        known = [name for name in dist.Backend.backend_list if dist.is_backend_available(name)]
        if name not in known:
            usable = ", ".join(name for name in known if name not in ("undefined", "fake"))
            raise ValueError(f"this torch has no backend {name!r}; it has {usable}")
