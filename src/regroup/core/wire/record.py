"""The base class of everything that core decides on or that crosses a socket."""

import msgspec


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """Immutable, and compared by value.

    One that is decoded as a member of a union has a `tag`. That is written out, so that the class
    can be renamed, and no two records share one.
    """
