"""What regroup keeps in an engine: the job's charter, its log of decisions, and facts."""

import os
import zlib
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from regroup.core import protocol as p
from regroup.core import seal
from regroup.core.evidence import shortened
from regroup.core.spec import ClusterSpec

T = TypeVar("T")

MAX_RECORD = 1 << 20  # etcd takes 1.5 MiB by default, and a TCPStore 8.
_MAX_UNPACKED = 15 << 20


class Charter(msgspec.Struct, frozen=True):
    """JSON, and the same in every version, so that any two can tell each other which they are."""

    protocol: int
    nonce: str
    proof: str


class Page(msgspec.Struct, frozen=True):
    """An entry of the log."""

    decisions: tuple[p.Decision, ...]
    date: float


class Told(msgspec.Struct, frozen=True):
    node: str
    number: int
    at: float  # On the sender's clock, as are the moments in its evidence.
    fact: p.Fact


def new_charter(cluster: ClusterSpec) -> bytes:
    nonce = os.urandom(16).hex()
    return msgspec.json.encode(Charter(p.VERSION, nonce, _proof(cluster, nonce)))


def read_charter(raw: bytes | None) -> Charter | None:
    try:
        charter = msgspec.json.decode(raw or b"", type=Charter)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None
    return charter if len(charter.nonce) == 32 and charter.nonce.isalnum() else None


def objection(cluster: ClusterSpec, charter: Charter | None) -> str:
    """Why this node cannot be of that job, if it cannot."""
    job = f"the job in {cluster.where}"
    if charter is None:
        return f"{job} is not regroup's, or its first record is malformed; use another --rdzv-id"
    if charter.protocol != p.VERSION:
        return (
            f"this node speaks regroup's protocol version {p.VERSION}, and {job} speaks version"
            f" {charter.protocol}; install the same regroup on every node"
        )
    if charter.proof != _proof(cluster, charter.nonce):
        has = "another REGROUP_SECRET, or none" if cluster.secret else "a secret"
        return f"{job} has {has}; give every node the same REGROUP_SECRET"
    return ""


def pack(key: bytes, place: str, record: object) -> bytes:
    packed = msgspec.msgpack.encode(record)
    sealed = seal.seal(key, place, zlib.compress(packed, 1))
    too_large = len(sealed) > MAX_RECORD or len(packed) > _MAX_UNPACKED
    if too_large and isinstance(record, Told):
        fact: Any = record.fact
        short = replace(fact, ranks=tuple(map(shortened, fact.ranks)))
        if short != fact:
            return pack(key, place, replace(record, fact=short))
    if too_large:
        raise ValueError(f"a record of {len(sealed):,} bytes is over the limit of {MAX_RECORD:,}")
    return sealed


def unpack(key: bytes, place: str, raw: bytes, kind: type[T]) -> T | None:
    """None for what is oversized, malformed, not the job's, or moved from another place."""
    content = seal.unseal(key, place, raw) if len(raw) <= MAX_RECORD else None
    try:
        packed = zlib.decompressobj().decompress(content or b"", _MAX_UNPACKED)
        return msgspec.msgpack.decode(packed, type=kind)
    except (ValueError, RecursionError, zlib.error, msgspec.DecodeError):
        return None


def _proof(cluster: ClusterSpec, nonce: str) -> str:
    return seal.seal(seal.job_key(cluster.secret, cluster.job_id, nonce), "charter", b"").hex()
