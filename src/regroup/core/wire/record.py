"""The base class of everything that core decides on or that crosses a socket."""

import msgspec


class Record(msgspec.Struct, frozen=True, tag=True, omit_defaults=True):
    """Immutable, compared by value, and tagged with its class name when encoded."""
