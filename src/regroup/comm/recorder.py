"""Evidence from torch's flight recorder."""

import json

import torch


def is_waiting() -> bool:
    """Whether a collective has been entered and has not finished."""
    dump = getattr(torch._C._distributed_c10d, "_dump_fr_trace_json", None)
    statuses = json.loads(dump(False)).get("pg_status", {}) if dump else {}
    return any(
        int(status["last_enqueued_collective"]) > int(status["last_completed_collective"])
        for status in statuses.values()
    )
