"""A launcher's trace: its state, then each event and the actions that followed, one a line.

The launcher is pure, so a trace replays. What may hold a secret is left out, and no rule reads it.
"""

import base64
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from regroup.core.actions import Action
from regroup.core.events import Event
from regroup.core.launcher import Launcher, Parts
from regroup.core.wire.protocol import VERSION

# The job's secret and the nonce that keys its signatures, the script's variables and arguments, and
# the bytes of its snapshots.
_HIDDEN = {"secret", "nonce", "resume", "forsaken", "environment", "variables", "argv", "data"}
_STAND_IN = "XXXX"  # Valid as text and as base64.


class Replayed(NamedTuple):
    line: int  # Of the event.
    launcher: Launcher
    recorded: list[Action]
    replayed: list[Action]


def state_line(parts: Parts) -> str:
    return json.dumps({"protocol": VERSION, "state": _plain(parts)}) + "\n"


def event_lines(event: Event, actions: Sequence[Action], now: float) -> str:
    lines = [{"at": now, "event": _plain(event), "actions": len(actions)}]
    lines += [{"at": now, "action": _plain(action)} for action in actions]
    return "".join(json.dumps(line) + "\n" for line in lines)


def replay(lines: Iterable[bytes]) -> Iterator[Replayed]:
    """ValueError for what is no trace of this version's. An end that is cut short is left out."""
    numbered, launcher = enumerate(lines, 1), None
    whole = ((number, line) for number, line in numbered if line.endswith(b"\n"))
    for number, line in whole:
        try:
            record = json.loads(line)
            if launcher is None or "state" in record:
                if record["protocol"] != VERSION:
                    raise ValueError(f"it is of protocol {record['protocol']}, not {VERSION}")
                launcher = Launcher(_typed(record["state"], Parts))
                continue
            event, count = _typed(record["event"], Event), record["actions"]
            at = float(record["at"])
            following = itertools.islice(whole, count)
            recorded = [_typed(json.loads(line)["action"], Action) for _, line in following]
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise ValueError(f"line {number}: {type(error).__name__}: {error}") from error
        if len(recorded) == count:
            replayed = [_typed(_plain(action), Action) for action in launcher.handle(event, at)]
            yield Replayed(number, launcher, recorded, replayed)


def _typed(plain: Any, kind: Any) -> Any:
    return msgspec.convert(plain, kind, strict=False, str_keys=True)


def _plain(record: object) -> Any:
    return _hide(msgspec.to_builtins(record, builtin_types=[bytes], str_keys=True))


def _hide(value: Any, key: str = "") -> Any:
    if key in _HIDDEN and isinstance(value, dict | list | tuple):
        return {} if isinstance(value, dict) else []
    if key in _HIDDEN and value and isinstance(value, str | bytes):
        return _STAND_IN
    if isinstance(value, dict):
        return {name: _hide(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_hide(item) for item in (value[:1] if key == "command" else value)]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
