"""From what `tree` wrote back to objects. It runs no code that the data names."""

import enum
import types
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from regroup.state.capture import attributes, classes, leaves, stand_ins, tree
from regroup.state.capture.tree import Path
from regroup.state.parts import generators
from regroup.torch_compat import sparse

_HEAP_TYPE = 1 << 9
_BUILTINS = {"deque": "list", "defaultdict": "dict", "frozenset": "set"}


class Lazy:
    """Stands for a parameter that has no shape yet."""


def decode(encoded: bytes, tensors: Sequence[Any] = ()) -> Any:
    return Decoder(lambda number, _: tensors[number]).decode(encoded, ())


class Decoder:
    """For one snapshot, whose parts it has to be given in the order of their encoding."""

    def __init__(
        self,
        tensor: Callable[[int, str], Any],
        objects: Mapping[str, Any] | None = None,
        plain: bool = False,
    ) -> None:
        """`tensor` takes a number, and the place that the tensor began at. `objects` are refilled,
        by those places. With `plain`, builtins stand in for the script's classes, and for all else
        that `torch.load` refuses with `weights_only`.
        """
        self.refilled: tree.Origins = {}
        self.replaced: set[str] = set()  # The kinds that builtins have stood in for.
        self._tensor = tensor
        self._objects = objects or {}
        self._plain = plain
        self._made: list[Any] = []
        self._unmarked = False

    def decode(self, encoded: bytes, path: Path, unmarked: bool = False) -> Any:
        """With `unmarked`, as in format 1, each object is taken to have begun where it is."""
        self._unmarked = unmarked
        return self._unpack(msgspec.msgpack.decode(encoded), path)

    def _unpack(self, node: Any, path: Path, origin: str = "") -> Any:
        if type(node) is not list:
            return self._leaf(node) if self._plain else node
        tag, *rest = node
        if self._plain and (builtin := _BUILTINS.get(tag.partition(" of ")[0])):
            self.replaced.add(tag.partition(" of ")[0])
            if tag == "frozenset":
                return set(map(self._key, self._items(rest, path)))
            tag, rest = builtin, rest[1:] if tag == "deque" else rest
        origin = tree.label_of(path) if self._unmarked else origin
        if tag == "tensor":
            return self._tensor(rest[0], origin)
        if tag == "began at":
            return self._unpack(rest[1], path, rest[0])
        if tag == "with attributes":
            mapping = self._unpack(rest[0], path, origin)
            others, items = self._unpack(rest[1], path)
            _refill_attributes(mapping, self._pairs(rest[2:], path), others, items)
            return mapping
        if tag == "same":
            return self._made[rest[0]]
        if tag in tree.IMMUTABLE:
            items = self._items(rest, path)
            return tree.IMMUTABLE[tag](map(self._key, items) if tag == "frozenset" else items)
        if tag in leaves.UNPACK:
            return self._leaf(leaves.UNPACK[tag](*rest))
        if tag == "lazy":
            return self._stand_in("lazy parameter", None) if self._plain else Lazy()
        if tag == "sparse":
            return sparse.put_together(self._pairs(rest, path))
        if tag == "enum":
            kind = self._class(rest[0], lambda kind: issubclass(kind, enum.Enum))
            return leaves.member(kind, rest[1]) if kind else rest[1]
        if tag == "namedtuple":
            kind = self._class(rest[0], lambda kind: issubclass(kind, tuple))
            return tuple.__new__(kind or tuple, self._items(rest[1:], path))
        own = self._objects.get(origin)
        made = self._mutable(tag, rest, path, None if id(own) in self.refilled else own, origin)
        if made is own:
            self.refilled[id(own)] = origin, own
        return made

    def _mutable(self, tag: str, rest: list[Any], path: Path, own: Any, origin: str) -> Any:
        """The object is listed before its contents are read, since they may refer to it."""
        number = len(self._made)
        self._made.append(None)
        if tag in ("config", "generator", "ndarray"):
            self._made[number] = self._whole(tag, rest, path, own)
            return self._made[number]
        made, items = self._empty(tag, rest, own)
        self._made[number] = made
        if made is own:
            self.refilled[id(own)] = origin, own
        if isinstance(made, dict) or tag == "object":
            _refill(made, self._pairs(items, path))
        else:
            values = items[0] if tag == "bytearray" else self._items(items, path)
            made.clear()
            made.update(map(self._key, values)) if tag == "set" else made.extend(values)
        return made

    def _empty(self, tag: str, rest: list[Any], own: Any) -> tuple[Any, list[Any]]:
        """The script's own object if it is of the right kind, or a new one; and its contents."""
        if tag == "deque":
            fits = type(own) is deque and own.maxlen == rest[0]
            return own if fits else deque(maxlen=rest[0]), rest[1:]
        if tag in ("list", "set", "bytearray"):
            plain = {"list": list, "set": set, "bytearray": bytearray}[tag]
            return own if isinstance(own, plain) else plain(), rest
        if tag == "object":
            if classes.name_of(type(own)) == rest[0]:
                return own, rest[1:]
            kind = self._class(rest[0], tree.has_fields)
            return _blank(kind) if kind else {}, rest[1:]
        items = rest[2:] if tag == "mapping" else rest
        if isinstance(own, dict):
            return own, items
        if tag == "mapping":
            kind = self._class(rest[0], lambda kind: issubclass(kind, dict))
            made = _blank(kind or dict)
            if kind and rest[1]:
                made.__dict__ = made
            return made, items
        if tag.startswith("defaultdict of "):
            return defaultdict(tree.FACTORIES.get(tag.rpartition(" ")[2])), items
        return tree.MAPPINGS[tag](), items

    def _whole(self, tag: str, rest: list[Any], path: Path, own: Any) -> Any:
        if tag == "ndarray":
            array = leaves.to_array(*rest)
            if self._plain:
                return self._leaf(array)
            form = type(array), array.shape, array.dtype
            if type(own) is form[0] and (own.shape, own.dtype) == form[1:] and own.flags.writeable:
                own[...] = array
                return own
            return array
        state = self._unpack(rest[-1], path)
        if self._plain:
            return self._stand_in(tag, state)
        if tag == "config":
            return _config(state, own)
        made = (
            own if generators.kind_of(own) == rest[0] else generators.new(rest[0], state, rest[1])
        )
        generators.put(made, state)
        return made

    def _items(self, nodes: list[Any], path: Path) -> list[Any]:
        return [self._unpack(node, (*path, at)) for at, node in enumerate(nodes)]

    def _pairs(self, nodes: list[Any], path: Path) -> dict[Any, Any]:
        pairs = {}
        for key_node, node in zip(nodes[::2], nodes[1::2], strict=True):
            key = self._key(self._unpack(key_node, (*path, "key")))
            while self._plain and key in pairs:  # As for a path beside the same string.
                key = f"{key}#"
            pairs[key] = self._unpack(node, (*path, key))
        return pairs

    def _key(self, value: Any) -> Any:
        return stand_ins.of_key(value) if self._plain else value

    def _leaf(self, value: Any) -> Any:
        plain = stand_ins.of_leaf(value) if self._plain else value
        return value if plain is value else self._stand_in(type(value).__name__, plain)

    def _stand_in(self, kind: str, value: Any) -> Any:
        self.replaced.add(kind)
        return value

    def _class(self, name: str, fits: Callable[[type], bool]) -> Any:
        if self._plain:
            return self._stand_in(name.partition(":")[2], None)
        return classes.find(name, fits)


def _blank(kind: type) -> Any:
    """By way of the builtin that it derives from, so without its own `__new__` or `__init__`."""
    base: Any = next(base for base in kind.__mro__ if not base.__flags__ & _HEAP_TYPE)
    return base.__new__(kind)


def _refill(own: Any, items: dict[Any, Any]) -> None:
    if isinstance(own, dict):
        own.clear()
        for key, value in items.items():
            own[key] = value
        return
    for name in tree.fields_of(own).keys() - items.keys():
        if name in getattr(own, "__dict__", {}):
            del own.__dict__[name]
        elif isinstance(getattr(type(own), name, None), types.MemberDescriptorType):  # A slot.
            object.__delattr__(own, name)
    for name, value in items.items():
        object.__setattr__(own, name, value)


def _refill_attributes(
    mapping: dict[Any, Any], kept: dict[Any, Any], others: Sequence[Any], items: Sequence[Any]
) -> None:
    """`items` are among `kept`. A `__setitem__` that copies, as EasyDict's, has parted the two."""
    now, known = attributes.of(mapping), {*kept, *others}
    gone = [name for name in now if name not in known and tree.is_data(now[name])]
    attributes.put(mapping, kept, gone)
    for name in items:
        if dict.__contains__(mapping, name):
            dict.__setitem__(mapping, name, kept[name])


def _config(values: Any, own: Any) -> Any:
    import omegaconf

    conf = omegaconf.OmegaConf
    if not tree.is_config(own) or conf.is_list(own) != isinstance(values, list):
        return conf.create(values)
    with omegaconf.flag_override(own, ["struct", "readonly"], False):
        _update(own, values, tree.plain_config(own))
    return own


def _update(config: Any, values: Any, now: Any) -> None:
    """Only what differs, so that the rest keeps its interpolations and its nodes."""
    if isinstance(values, list):
        if values != now:
            config[:] = values
        return
    for key in now.keys() - values.keys():
        del config[key]
    for key, value in values.items():
        if isinstance(value, dict | list) and type(now.get(key)) is type(value):
            _update(config[key], value, now[key])
        elif key not in now or now[key] != value:
            config[key] = value
