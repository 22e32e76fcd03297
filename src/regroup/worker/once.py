"""Runs a function once a process, though each attempt makes it anew.

Within an attempt, two functions are one if they have the same code and work on the same things.
After a restart in place those things are new too, so a function takes over the result of an
earlier attempt's that looked the same, or that was given at the same place outside any loop.
"""

import contextlib
import dis
import functools
import gc
import re
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from regroup.worker import captured
from regroup.worker.monitor.interrupt import uninterrupted

Place = tuple[tuple[types.CodeType, int], ...]  # The calls that led here, the innermost first.
Watch = Callable[[types.FrameType], contextlib.AbstractContextManager[object]]  # Takes the caller.

_COUNTS_ATTEMPTS = re.compile("attempt|restart|retr[yi]", re.IGNORECASE)


class _Value(NamedTuple):
    identity: object
    description: object

    def matches(self, other: "_Value") -> bool:
        return self.identity == other.identity or self.description == other.description


@dataclass(eq=False)
class _Made:
    result: Any
    looks: list[_Value]  # Of what the function worked on, before it ran.
    attempt: int | None = None  # The last that asked for it. None once no attempt can follow that.
    function: object = None
    contents: list[_Value] = field(default_factory=list)
    places: set[Place] = field(default_factory=set)


_named: dict[str, Any] = {}
_made: dict[object, list[_Made]] = {}  # By code.
_watch: Watch = contextlib.nullcontext


def by_name(function: Callable[[], Any], name: str, caller: types.FrameType) -> Any:
    if name not in _named:
        with uninterrupted(), _watch(caller):
            _named[name] = function()
    return _named[name]


def by_function(function: Callable[[], Any], attempt: int, caller: types.FrameType) -> Any:
    code, values = captured.of(function)
    known = _made.setdefault(code, [])
    place, own = _place_of(caller), captured.identity_of(function)
    contents = _contents(values)
    made = next((each for each in known if each.function == own), None)
    made = made or next((each for each in known if _match(each.contents, contents)), None)
    if made is None:
        looks = [_looks(name, value, attempt) for name, value in values]
        made = _of_earlier_attempt(known, looks, place, attempt)
        with uninterrupted(), _watch(caller):
            if made is None:
                known.append(made := _Made(function(), looks, attempt))
            made.function, made.contents = own, _contents(captured.of(function).values)
    made.attempt = attempt
    made.places.add(place)
    return made.result


@contextlib.contextmanager
def watched_by(watch: Watch) -> Iterator[None]:
    """Meanwhile each function runs inside `watch`."""
    global _watch
    _watch = watch
    try:
        yield
    finally:
        _watch = contextlib.nullcontext


def begin_attempts() -> None:
    """A restartable function is called. Its attempts repeat nothing that came before."""
    for known in _made.values():
        for made in known:
            made.attempt = None


def forget_attempt() -> None:
    while captured.let_go():
        gc.collect()


def _of_earlier_attempt(
    known: list[_Made], looks: list[_Value], place: Place, attempt: int
) -> _Made | None:
    """None if the function is a new one."""
    earlier = [made for made in known if made.attempt not in (None, attempt)]
    here = [made for made in earlier if place in made.places]
    alike = [made for made in earlier if _match(made.looks, looks)]
    on_this_line = [made for made in alike if any(at[:1] == place[:1] for at in made.places)]
    found = [made for made in alike if made in here] or on_this_line
    if not found and not any(_is_in_loop(*call) for call in place):
        found = here
    if len(found) == 1:
        return found[0]
    # Where another has been recognised by its looks, this one would have been too.
    looks_hold = any(made.attempt == attempt and place in made.places for made in known)
    if not found and not alike and (looks_hold or not here):
        return None
    code, offset = place[0]
    line = next(line for start, end, line in code.co_lines() if start <= offset < end)
    raise RuntimeError(
        f"on_rank_zero cannot tell whether the function at {code.co_filename}:{line} is one that"
        " ran before the restart, or which; give it name=..., the same in every attempt"
    )


def _contents(values: list[tuple[str, Any]]) -> list[_Value]:
    return [_Value(captured.identity_of(x), captured.contents_of(x)) for _, x in values]


def _looks(name: str, value: Any, attempt: int) -> _Value:
    if type(value) is int and value == attempt and _COUNTS_ATTEMPTS.search(name):
        return _Value("the attempt", "the attempt")
    return _Value(captured.identity_of(value), captured.looks_of(value))


def _match(these: list[_Value], those: list[_Value]) -> bool:
    return len(these) == len(those) and all(map(_Value.matches, these, those))


def _place_of(frame: types.FrameType | None) -> Place:
    """From the restartable function on."""
    restart, calls = sys.modules.get("regroup.worker.restart"), list[Any]()
    while frame and not (calls and restart and frame.f_globals is vars(restart)):
        calls.append((frame.f_code, _start_of_call(frame.f_code, frame.f_lasti)))
        frame = frame.f_back
    return tuple(calls)


@functools.cache
def _start_of_call(code: types.CodeType, offset: int) -> int:
    """A frame's offset within a call shifts once the interpreter has specialised that call."""
    steps = [each for each in dis.get_instructions(code) if each.offset <= offset]
    is_second_half = len(steps) > 1 and steps[-2].opname == "PRECALL"
    return steps[-2 if is_second_half else -1].offset


@functools.cache
def _is_in_loop(code: types.CodeType, offset: int) -> bool:
    jumps = (each for each in dis.get_instructions(code) if "JUMP" in each.opname)
    return any(jump.argval <= offset <= jump.offset for jump in jumps)
