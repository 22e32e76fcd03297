"""Last words for a rank that Gloo ends from one of its own threads.

Gloo answers a message of the wrong size with an exception that nothing catches, and the flight
recorder would go with the process. `std::terminate` runs in ordinary context, unlike a handler for
the SIGABRT that follows it, so Python can run there.
"""

import atexit
import contextlib
import ctypes
import os
from collections.abc import Callable
from pathlib import Path

_Handler = ctypes.CFUNCTYPE(None)
_installed: list[object] = []


def before_gloo_terminates(last_words: Callable[[], None]) -> None:
    if _installed:
        return
    with contextlib.suppress(OSError, AttributeError):
        set_terminate = ctypes.CDLL("libstdc++.so.6")._ZSt13set_terminatePFvvE
        set_terminate.argtypes, set_terminate.restype = [_Handler], _Handler

        def handle() -> None:
            with contextlib.suppress(BaseException):
                if b"gloo" in Path("/proc/thread-self/comm").read_bytes():
                    last_words()
            previous()

        _installed.append(_Handler(handle))
        previous = set_terminate(_installed[0])
        atexit.register(set_terminate, previous)  # Python cannot be called once it finalises.
        os.register_at_fork(after_in_child=lambda: set_terminate(previous))
