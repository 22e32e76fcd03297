"""What the hooks in torch have seen in this attempt. The probe reads it; it needs no torch."""

from collections.abc import Callable
from dataclasses import dataclass

from regroup.core.evidence import Raised


@dataclass
class Notes:
    hooked: bool = False
    supervised: bool = False  # A probe is attached.
    began_group: bool = False
    aborted: Raised | None = None
    left_at: float | None = None
    collectives: int = 0  # Of groups that have gone.
    on_joining: Callable[[], None] = lambda: None
    on_abort: Callable[[], None] = lambda: None
    on_joined: Callable[[], None] = lambda: None


notes = Notes()
