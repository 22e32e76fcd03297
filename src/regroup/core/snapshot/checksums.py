"""Whether ranks agree on the tensors of which they keep one copy."""

from collections.abc import Mapping, Sequence

_AMONG = "\n"


def name_of(key: str, among: str) -> str:
    """Of a checksum. `among` tells which ranks have to have the same; empty for all."""
    return f"{key}{_AMONG}{among}"


def unequal(checksums: Sequence[Mapping[str, int]]) -> list[str]:
    """The keys on which the ranks differ, or which some of them lack."""
    values: dict[str, list[int]] = {}
    for of_rank in checksums:
        for name, value in of_rank.items():
            values.setdefault(name, []).append(value)
    return sorted(
        {
            name.rpartition(_AMONG)[0]
            for name, found in values.items()
            if len(set(found)) > 1 or (name.endswith(_AMONG) and len(found) < len(checksums))
        }
    )


def differ(keys: Sequence[str]) -> str:
    more = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
    return f"the ranks differ in {keys[0]}{more}, so each rank now keeps its own"
