"""What the callbacks of both Trainers share: their arguments, and their way to refuse a run."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from regroup.core.errors import StateError
from regroup.core.snapshot.trainers import Site
from regroup.core.wire.snapshots import OnNan
from regroup.state.ranks import say
from regroup.state.settings import Frozen, settings_of
from regroup.worker import identity

if TYPE_CHECKING:
    from regroup.integrations.run import Run

C = TypeVar("C", bound="BaseCallback")

_OUR_PARTS = ("model", "optimizer", "scheduler", "scaler", "precision", "trainer")
_said: set[str] = set()


class Unsupported(StateError):
    """A set-up that cannot be kept. It is found before a restore has changed anything."""

    def __init__(
        self, words: str, what: str, fatal: bool = True, always_said: bool = False
    ) -> None:
        super().__init__(words)
        self.what, self.fatal = what, fatal
        self.always_said = always_said  # Only a restart meets it.


def refuse(what: str) -> NoReturn:
    raise Unsupported(
        f"RegroupCallback cannot resume a run with {what}. Do without that, or remove the callback"
        " and resume from the library's own checkpoints",
        what,
    )


def refuse_version(what: str) -> NoReturn:
    """The script is not at fault, and so runs on."""
    raise Unsupported(what, what, fatal=False)


def say_unsupported(who: str, what: str, always: bool, mend: str = "") -> None:
    """Once a process, and unless `always` only in the first attempt."""
    if what not in _said and (always or identity.attempt() == 0):
        _said.add(what)
        say(
            f"{who} cannot resume a run with {what}. Training goes on without it, so a restart goes"
            f" back to the script's own checkpoints{mend}"
        )


class BaseCallback:
    """Takes the arguments of `State.steps`, and as `parts` more of what `State` itself takes."""

    _run: "Run | None" = None
    is_automatic = False  # --auto-resume has added it, and not the script.
    site: Site | None = None  # Of an automatic one, which has no name.

    def __init__(
        self,
        every: int | None = None,
        directory: str | os.PathLike[str] | None = None,
        *,
        save_every: int | None = None,
        keep: int = 3,
        keep_every: int | None = None,
        name: str | None = None,
        on_nan: OnNan = "restart",
        frozen: Frozen = "keep",
        parts: Mapping[str, Any] | None = None,
    ) -> None:
        self.options: dict[str, Any] = {"every": every, "save_every": save_every, "keep": keep}
        self.options["directory"] = None if directory is None else os.fspath(directory)
        self.options |= {"keep_every": keep_every, "name": name, "on_nan": on_nan, "frozen": frozen}
        settings_of(**self.options)  # A bad one is refused now.
        self.parts = dict(parts or {})
        for part in self.parts:
            if part.rstrip("0123456789") in _OUR_PARTS:
                raise ValueError(
                    f"the callback has a part {part!r} of its own; choose another name"
                )

    @classmethod
    def automatic(cls: type[C], **options: Any) -> C:
        callback = cls(**options)
        callback.is_automatic = True
        return callback

    @contextlib.contextmanager
    def _setting_up(self) -> Iterator[None]:
        """After a refusal that is not to end the job, the library trains as without a callback."""
        try:
            yield
        except Unsupported as refusal:
            self._close()
            if refusal.fatal and not self.is_automatic:
                raise
            who = "--auto-resume" if self.is_automatic else "RegroupCallback"
            say_unsupported(who, refusal.what, refusal.always_said)
        except BaseException:
            self._close()
            raise

    def _close(self) -> None:
        run, self._run = self._run, None
        if run:
            run.close()
