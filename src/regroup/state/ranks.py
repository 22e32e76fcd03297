"""Which rank this is, and lines that only one rank prints."""

import os
import sys

from regroup.core.text import plain
from regroup.torch_compat import world
from regroup.worker.monitor import probe


def rank_and_size() -> tuple[int, int]:
    launched = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    return launched if probe.current() else world.place() or launched


def say(text: str, on_any_rank: bool = False) -> None:
    if on_any_rank or rank_and_size()[0] == 0:
        print(f"regroup: {plain(text)}\n", end="", file=sys.stderr)  # One write, among others'.
