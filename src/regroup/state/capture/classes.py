"""A script's own classes, by name. Finding one imports nothing and runs none of its code."""

import sys
from collections.abc import Callable, Iterator

from regroup.core.errors import StateError


def name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def find(name: str, fits: Callable[[type], bool]) -> type:
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for step in path.split("."):
        found = getattr(found, "__dict__", {}).get(step)
    if not isinstance(found, type):  # It was defined in a function, maybe once for each attempt.
        found = [None, *(kind for kind in _all(object, set()) if name_of(kind) == name)][-1]
    if not (isinstance(found, type) and fits(found)):
        raise StateError(f"it holds a {path} of {module}; import or define that before the loop")
    return found


def _all(base: type, seen: set[int]) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(base)
    for kind in subclasses:
        if id(kind) not in seen:
            seen.add(id(kind))
            if isinstance(getattr(kind, "__module__", None), str):
                yield kind
            yield from _all(kind, seen)
