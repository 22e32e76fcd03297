"""What a subclass of dict has beside its items, and any object in slots. Their code is not run."""

import contextlib
import types
from collections.abc import Iterable
from typing import Any


def of(mapping: dict[Any, Any]) -> dict[Any, Any]:
    return {**_dict_of(mapping), **in_slots(mapping)}


def in_slots(value: Any) -> dict[str, Any]:
    found = {}
    for name, slot in _slots(value).items():
        with contextlib.suppress(AttributeError):  # It is not set.
            found[name] = slot.__get__(value)
    return found


def put(mapping: dict[Any, Any], values: dict[Any, Any], gone: Iterable[Any]) -> None:
    """A builtin that stands in for its class has no room for them."""
    own, slots = _dict_of(mapping), _slots(mapping)
    for name in gone:
        if name in slots:
            slots[name].__delete__(mapping)
        else:
            del own[name]
    for name, value in values.items():
        if name in slots:
            slots[name].__set__(mapping, value)
        else:
            own[name] = value


def _dict_of(mapping: dict[Any, Any]) -> dict[Any, Any]:
    """Not one that is the mapping itself, or that a property makes of its items."""
    kinds = type(mapping).__mro__
    getter = next((vars(kind)["__dict__"] for kind in kinds if "__dict__" in vars(kind)), None)
    own = getter.__get__(mapping) if isinstance(getter, types.GetSetDescriptorType) else {}
    return {} if own is mapping else own


def _slots(value: Any) -> dict[str, Any]:
    return {
        name: slot
        for kind in reversed(type(value).__mro__)
        if "__slots__" in vars(kind)
        for name, slot in vars(kind).items()
        if isinstance(slot, types.MemberDescriptorType)
    }
