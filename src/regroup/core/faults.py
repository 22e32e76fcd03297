"""`--inject`: faults on purpose, and when each is due."""

import math
import random
from typing import Literal, cast, get_args

from msgspec.structs import replace

from regroup.core.record import Record

FaultKind = Literal["raise", "kill", "hang", "freeze"]


class Fault(Record, frozen=True):
    kind: FaultKind
    rank: int | None = None  # None: any, drawn anew each time.
    after_s: float | None = None
    every_s: float | None = None


class Plan(Record, frozen=True):
    """One fault's place in time."""

    fault: Fault
    due: float = math.inf
    fired: int = 0


def parse_fault(text: str) -> Fault:
    """Read `kill:rank=1,after=5`. A ValueError says what is wrong with it."""
    kind, _, rest = text.partition(":")
    if kind not in get_args(FaultKind):
        raise ValueError(f"the kind must be one of {', '.join(get_args(FaultKind))}")
    settings: dict[str, str] = {}
    for item in rest.split(",") if rest else []:
        key, _, value = item.strip().partition("=")
        if key not in ("rank", "after", "every") or key in settings:
            raise ValueError("rank=, after= and every= are the settings, each at most once")
        settings[key] = value
    if "after" not in settings and "every" not in settings:
        raise ValueError("say when, with after=SECONDS or every=SECONDS")
    rank = settings.get("rank", "any")
    if rank != "any" and not (rank.isascii() and rank.isdigit() and len(rank) < 10):
        raise ValueError("rank must be a rank's number, or 'any'")
    fault = Fault(
        cast(FaultKind, kind),
        None if rank == "any" else int(rank),
        _seconds(settings, "after"),
        _seconds(settings, "every"),
    )
    if fault.every_s == 0:
        raise ValueError("every must be above zero")
    return fault


def _seconds(settings: dict[str, str], key: str) -> float | None:
    if key not in settings:
        return None
    try:
        value = float(settings[key])
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(f"{key} must be a number of seconds, not negative")
    return value


def arm(plan: Plan, now: float) -> Plan:
    """The ranks are training. `after` counts from the first such moment, `every` from each."""
    fault = plan.fault
    if fault.after_s is not None and not plan.fired:
        return replace(plan, due=min(plan.due, now + fault.after_s))
    return replace(plan, due=now + (fault.every_s or math.inf))


def fire(plan: Plan, now: float, ranks: int, seed: str) -> tuple[Plan, int]:
    """The plan's next turn, and the rank that this one hits."""
    rank = plan.fault.rank
    if rank is None:
        rank = random.Random(f"{seed}/{plan.fault}").randrange(ranks)
    return arm(replace(plan, fired=plan.fired + 1), now), rank
