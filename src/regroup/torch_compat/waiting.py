"""Waits that end as ready, aborted or timed out."""

import math
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol

from regroup.core import config
from regroup.core.errors import Aborted, WaitTimeout
from regroup.torch_compat.flag import abort_flag, check
from regroup.torch_compat.threads import Call

_transfers: "weakref.WeakKeyDictionary[Work, Call]" = weakref.WeakKeyDictionary()


class Work(Protocol):
    def is_completed(self) -> bool: ...

    def wait(self) -> Any: ...


def to_seconds(timeout: float | timedelta) -> float:
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    if not isinstance(timeout, int | float):
        raise TypeError(f"timeout must be seconds or a timedelta, not {type(timeout).__name__}")
    if not timeout >= 0:
        raise ValueError(f"timeout must not be negative or NaN, but is {timeout}")
    return timeout


def wait(ready: Callable[[], object] | Work, timeout: float | timedelta | None = 30) -> None:
    """Return once `ready()` is true, or the Work is done. Else raise Aborted or WaitTimeout.

    An abort wins over readiness: what an aborted step has produced cannot be trusted.
    """
    timeout_s = math.inf if timeout is None else to_seconds(timeout)
    if not (callable(ready) or hasattr(ready, "is_completed")):
        raise TypeError(f"wait takes a function or a Work, not {type(ready).__name__}")
    flag = abort_flag()
    check(flag)
    is_ready = ready if callable(ready) else _doneness(ready)
    start = time.monotonic()
    while True:
        try:
            done = is_ready()
        except Exception:
            check(flag)
            raise
        check(flag)
        if done:
            return
        waited_s = time.monotonic() - start
        if waited_s >= timeout_s:
            raise WaitTimeout(f"not ready after {timeout_s:g} s, and nothing was aborted")
        time.sleep(min(waited_s / 8, config.MAX_NAP_S))  # Late by an eighth of the wait at most.


def raise_for(outcome: Any) -> None:
    """Raise what a C++ `regroup::Wait` stands for: an int, or one in a tensor or a ctypes word."""
    value = int(getattr(outcome, "value", outcome))
    if value == 1:
        raise Aborted(abort_flag().reason)
    if value == 2:
        raise WaitTimeout("a wait loop ran out of time, and nothing was aborted")
    if value != 0:
        raise ValueError(f"{value} is no outcome of a wait: 0 is ready, 1 aborted, 2 timed out")


def _doneness(work: Any) -> Callable[[], bool]:
    def collective_done() -> bool:
        if not work.is_completed():
            return False
        work.wait()  # Raises its error, and orders the caller's stream after it.
        return True

    try:
        getattr(work, "get_future", lambda: None)()
    except RuntimeError:
        pass
    else:
        return collective_done
    # Gloo's send and recv have no future. They complete only inside their one `wait`.
    if work not in _transfers:
        if work.is_completed():
            return lambda: True
        _transfers[work] = Call(work.wait)
    call = _transfers[work]

    def transfer_done() -> bool:
        done = call.wait(0)
        if done and call.error:
            raise call.error
        return done

    return transfer_done
