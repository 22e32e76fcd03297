"""What the stack shows of a call to train: the script's lines, and the pass of each loop."""

import argparse
import ast
import dataclasses
import enum
import hashlib
import linecache
import os
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from msgspec.structs import replace

from regroup.core.snapshot.edits import has_double
from regroup.core.snapshot.trainers import Site
from regroup.state import callers
from regroup.worker.warm.imports import is_installed

_PLAIN = (str, bytes, int, float, type(None), range, enum.Enum, os.PathLike, type)
_LONGEST = 40  # Of a value, before a digest takes its place.


def site_of(output: str) -> Site:
    every = list(callers.stack())
    own = [frame for frame in every if not is_installed(frame.f_code.co_filename)]
    loops = [loop for frame in reversed(own) for loop in _loops(frame)]
    place = callers.place()
    stack = tuple(call for call in place.calls.stack if call.text != call.function)
    return Site(
        lines=_digest(ascii([_line(frame) for frame in own or every])),
        variables=" ".join(filter(None, loops)),
        output=ascii(output)[1:-1],
        # An edit may have put the double first, and it then has the other's `lines`.
        in_loop=place.repeated != "never" or has_double(place.calls),
        is_vague=not all(loops),
        calls=replace(place.calls, stack=stack),
    )


def _line(frame: FrameType) -> tuple[str, str, int]:
    """By its text, so that a later job still knows it after an edit above it."""
    lines = [line.strip() for line in linecache.getlines(frame.f_code.co_filename)]
    *before, text = lines[: frame.f_lineno] or [str(frame.f_lineno)]
    return frame.f_code.co_name, text, before.count(text)


def _loops(frame: FrameType) -> Iterator[str]:
    """For each `for` around the frame's line, its variables. Empty if they say nothing."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except (SyntaxError, ValueError):  # It has been edited since.
        yield ""
        return
    for target in _targets(tree, frame.f_lineno):
        names = [node.id for node in ast.walk(target) if isinstance(node, ast.Name)]
        values = {name: frame.f_locals[name] for name in names if name in frame.f_locals}
        if values:  # Else it is the loop of another frame.
            yield _spell_pass(values)


def _targets(node: ast.AST, line: int) -> Iterator[ast.expr]:
    if isinstance(node, ast.For) and node.body[0].lineno <= line <= (node.body[-1].end_lineno or 0):
        yield node.target
    yield from (each.target for each in getattr(node, "generators", ()))
    for child in ast.iter_child_nodes(node):
        if getattr(child, "lineno", line) <= line <= getattr(child, "end_lineno", line):
            yield from _targets(child, line)


def _spell_pass(values: Mapping[str, Any]) -> str:
    texts = {}
    for name, value in values.items():
        try:
            text = ascii(_plain(value))
        except (TypeError, RecursionError):
            continue
        texts[name] = text if len(text) <= _LONGEST else _digest(text)
    if len(texts) < len(values):  # `enumerate` may be counting only what is left to do.
        texts = {name: text for name, text in texts.items() if not isinstance(values[name], int)}
    return " ".join(f"{name}={text}" for name, text in texts.items())


def _plain(value: Any) -> Any:
    """Raises TypeError for an object whose text need not say what it holds."""
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray | numpy.generic):
        return _plain(value.tolist())
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, Mapping):
        return [(_plain(key), _plain(each)) for key, each in value.items()]
    if dataclasses.is_dataclass(value) or isinstance(value, argparse.Namespace):
        return _plain(vars(value))
    raise TypeError


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
