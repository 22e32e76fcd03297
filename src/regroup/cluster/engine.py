"""The small key-value interface through which nodes meet, and its form for one node."""

from typing import Protocol


class Engine(Protocol):
    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, value: bytes) -> None: ...

    def compare_and_set(self, key: str, expected: bytes | None, value: bytes) -> bool:
        """Store `value` only if the key holds `expected`; None stands for no value."""

    def delete(self, key: str) -> None: ...


class MemoryEngine:
    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}

    def get(self, key: str) -> bytes | None:
        return self._values.get(key)

    def put(self, key: str, value: bytes) -> None:
        self._values[key] = value

    def compare_and_set(self, key: str, expected: bytes | None, value: bytes) -> bool:
        if self._values.get(key) != expected:
            return False
        self._values[key] = value
        return True

    def delete(self, key: str) -> None:
        self._values.pop(key, None)
