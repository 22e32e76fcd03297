"""This process's abort flag. It does not need torch."""

import os

from regroup.core.errors import Aborted
from regroup.process.flag import FlagPage


class AbortFlag:
    """One attempt's flag: a 32-bit word that is zero until the attempt is aborted."""

    def __init__(self, page: FlagPage) -> None:
        self._page = page
        self._index = page.current
        self._reasons: list[str] = []

    def is_set(self) -> bool:
        return self._page.words[self._index] != 0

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
        self.ended = False  # The whole attempt is over, so a new group cannot help.


_processes: dict[int, _Process] = {}


def _process() -> _Process:
    """By pid, since a fork must not share its parent's page. No lock: signal handlers call it."""
    pid = os.getpid()
    return _processes.get(pid) or _processes.setdefault(pid, _Process())


def current() -> AbortFlag:
    return _process().flag


def page() -> FlagPage:
    return _process().page


def raise_flag(reason: str, *, ends_attempt: bool = False) -> None:
    process = _process()
    process.ended |= ends_attempt
    process.flag._set(reason)


def attempt_ended() -> bool:
    return _process().ended


def check() -> None:
    flag = current()
    if flag.is_set():
        raise Aborted(flag.reason)


def renew() -> None:
    """Start with a clear flag. Holders of the old one go on seeing it set."""
    process = _process()
    if process.flag.is_set() and not process.ended:
        process.page.advance()
        process.flag = AbortFlag(process.page)
