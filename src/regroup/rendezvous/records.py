"""What regroup keeps in a back end: the job's record, its log of decisions, and facts."""

import os
import zlib
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from regroup.core.diagnosis.evidence import shortened
from regroup.core.spec import ClusterSpec
from regroup.core.wire import protocol as p
from regroup.core.wire import signing
from regroup.rendezvous.backend import JOB_KEY

T = TypeVar("T")

MAX_RECORD = 1 << 20  # etcd takes 1.5 MiB by default, and a TCPStore 8.
_MAX_UNPACKED = 15 << 20


class TooLarge(ValueError):
    pass


class JobRecord(msgspec.Struct, frozen=True):
    """JSON, and the same in every version, so that any two can tell each other which they are."""

    protocol: int
    nonce: str
    proof: str


class StoredEntry(msgspec.Struct, frozen=True):
    """Of the log. Its number is in its key."""

    decisions: tuple[p.Decision, ...]
    date: float


class Told(msgspec.Struct, frozen=True):
    node: str
    number: int
    at: float  # On the sender's clock, as are the moments in its evidence.
    fact: p.Fact


def new_job_record(cluster: ClusterSpec) -> bytes:
    nonce = os.urandom(16).hex()
    return msgspec.json.encode(JobRecord(p.VERSION, nonce, _proof(cluster, nonce)))


def read_job_record(raw: bytes | None) -> JobRecord | None:
    try:
        job_record = msgspec.json.decode(raw or b"", type=JobRecord)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None
    return job_record if len(job_record.nonce) == 32 and job_record.nonce.isalnum() else None


def objection(cluster: ClusterSpec, job_record: JobRecord | None) -> str:
    """Why this node cannot be of that job, if it cannot."""
    job = f"the job in {cluster.where}"
    if job_record is None:
        return f"{job} is not regroup's, or its first record is malformed; use another --rdzv-id"
    if job_record.protocol != p.VERSION:
        return (
            f"this node speaks regroup's protocol version {p.VERSION}, and {job} speaks version"
            f" {job_record.protocol}; install the same regroup on every node"
        )
    if job_record.proof != _proof(cluster, job_record.nonce):
        has = "another REGROUP_SECRET, or none" if cluster.secret else "a secret"
        return f"{job} has {has}; give every node the same REGROUP_SECRET"
    return ""


def pack(key: bytes, place: str, record: object) -> bytes:
    packed = msgspec.msgpack.encode(record)
    signed = signing.sign(key, place, zlib.compress(packed, 1))
    too_large = len(signed) > MAX_RECORD or len(packed) > _MAX_UNPACKED
    if too_large and isinstance(record, Told):
        fact: Any = record.fact
        short = replace(fact, ranks=tuple(map(shortened, fact.ranks)))
        if short != fact:
            return pack(key, place, replace(record, fact=short))
    if too_large:
        raise TooLarge(f"a record of {len(signed):,} bytes is over the limit of {MAX_RECORD:,}")
    return signed


def unpack(key: bytes, place: str, raw: bytes, kind: type[T]) -> T | None:
    """None for what is oversized, malformed, not the job's, or moved from another place."""
    content = signing.verify(key, place, raw) if len(raw) <= MAX_RECORD else None
    try:
        packed = zlib.decompressobj().decompress(content or b"", _MAX_UNPACKED)
        return msgspec.msgpack.decode(packed, type=kind)
    except (ValueError, RecursionError, zlib.error, msgspec.DecodeError):
        return None


def _proof(cluster: ClusterSpec, nonce: str) -> str:
    return signing.sign(signing.job_key(cluster.secret, cluster.job_id, nonce), JOB_KEY, b"").hex()
