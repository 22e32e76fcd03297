"""This process's abort flag. It does not need torch."""

import os
import threading
from typing import TYPE_CHECKING

from regroup.core.errors import Aborted
from regroup.process.flag import FlagPage

if TYPE_CHECKING:
    import torch


class AbortFlag:
    """One attempt's flag: a 32-bit word that is zero until the attempt is aborted."""

    def __init__(self, page: FlagPage) -> None:
        self._page = page
        self._index = page.current
        self._reasons: list[str] = []

    def is_set(self) -> bool:
        return self._page.words[self._index] != 0

    @property
    def address(self) -> int:
        """Of the word, for host code. It stays valid as long as the process lives."""
        return self._page.address + 4 * self._index

    def device_address(self, device: "torch.device | str | int") -> int:
        """Of the word, for kernels on that device. Ask before launching any that may hang."""
        from regroup.torch_compat import mapping

        return mapping.device_address(self._page.address, device) + 4 * self._index

    @property
    def reason(self) -> str:
        """Why it was set first. The agent sets the word a moment before it sends the reason."""
        return self._reasons[0] if self._reasons else "the attempt was ended"

    def _set(self, reason: str) -> None:
        if not self._reasons:
            self._reasons.append(reason)
        self._page.words[self._index] = 1


class _Process:
    def __init__(self) -> None:
        self.page = FlagPage()
        self.flag = AbortFlag(self.page)
        # Held while an abort is carried out, so that a late one cannot hit the next groups.
        self.aborting = threading.RLock()
        self.ended = False  # The whole attempt is over, so a new group cannot help.


_processes: dict[int, _Process] = {}


def _process() -> _Process:
    """By pid, since a fork must not share its parent's page. No lock: signal handlers call it."""
    pid = os.getpid()
    return _processes.get(pid) or _processes.setdefault(pid, _Process())


def abort_flag() -> AbortFlag:
    """This attempt's flag. Ask again after a restart, and in each `process_group` block."""
    return _process().flag


def page() -> FlagPage:
    return _process().page


def raise_flag(reason: str, *, ends_attempt: bool = False) -> None:
    process = _process()
    process.ended |= ends_attempt
    process.flag._set(reason)


def aborting() -> threading.RLock:
    return _process().aborting


def attempt_ended() -> bool:
    return _process().ended


def check(flag: AbortFlag | None = None) -> None:
    flag = flag or abort_flag()
    if flag.is_set():
        raise Aborted(flag.reason)


def renew() -> None:
    """Start with a clear flag. Holders of the old one go on seeing it set."""
    process = _process()
    with process.aborting:
        if process.flag.is_set() and not process.ended:
            process.page.advance()
            process.flag = AbortFlag(process.page)


def begin_attempt() -> None:
    with aborting():
        _process().ended = False
        renew()
