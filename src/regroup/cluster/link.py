"""One node's use of the engine: numbered facts to the leader, numbered decisions back."""

from collections import Counter
from collections.abc import Iterable, Iterator

import msgspec

from regroup.cluster.engine import Engine
from regroup.core.protocol import Decision, Fact

KEPT_DECISIONS = 256  # Far more than one attempt takes, and no node falls an attempt behind.


class Deposed(Exception):
    """Another leader has published a decision in this one's place."""


class Link:
    def __init__(self, engine: Engine, node: str) -> None:
        self._engine = engine
        self._node = node
        self._told = 0
        self._published = 0
        self._obeyed = 0
        self._heard: Counter[str] = Counter()
        self._facts = msgspec.msgpack.Decoder(Fact)
        self._decisions = msgspec.msgpack.Decoder(Decision)

    def tell(self, fact: Fact) -> None:
        self._engine.put(f"fact/{self._node}/{self._told}", msgspec.msgpack.encode(fact))
        self._told += 1

    def decisions(self) -> Iterator[Decision]:
        """Those that this node has not seen yet, in order."""
        while (raw := self._engine.get(f"decision/{self._obeyed}")) is not None:
            self._obeyed += 1
            yield self._decisions.decode(raw)

    def facts(self, nodes: Iterable[str]) -> Iterator[tuple[str, Fact]]:
        """For the leader: each node's new facts, in the order in which it told them."""
        for node in nodes:
            while (raw := self._engine.get(key := f"fact/{node}/{self._heard[node]}")) is not None:
                self._engine.delete(key)
                self._heard[node] += 1
                yield node, self._facts.decode(raw)

    def publish(self, decision: Decision) -> None:
        """For the leader. A number can be taken once, so two leaders cannot both decide."""
        key = f"decision/{self._published}"
        if not self._engine.compare_and_set(key, None, msgspec.msgpack.encode(decision)):
            raise Deposed(key)
        self._engine.delete(f"decision/{self._published - KEPT_DECISIONS}")
        self._published += 1
