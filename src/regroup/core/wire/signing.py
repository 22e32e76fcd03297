"""Proof that a record comes from the job, and is meant for the very place where it is found."""

import hmac

_SIZE = 32


def job_key(secret: bytes, job_id: str, nonce: str) -> bytes:
    """Without a secret it still tells one job's records from another's."""
    return hmac.digest(secret, f"regroup\0{job_id}\0{nonce}".encode(), "sha256")


def sign(key: bytes, place: str, content: bytes) -> bytes:
    return _mac(key, place, content) + content


def verify(key: bytes, place: str, signed: bytes) -> memoryview | None:
    content = memoryview(signed)[_SIZE:]
    return content if hmac.compare_digest(signed[:_SIZE], _mac(key, place, content)) else None


def _mac(key: bytes, place: str, content: bytes | memoryview) -> bytes:
    mac = hmac.new(key, place.encode() + b"\0", "sha256")
    mac.update(content)
    return mac.digest()
