"""Stragglers, from samples of model ranks on a virtual clock to the leader's finding."""

import random

import msgspec
import pytest

from regroup.core.diagnosis import stragglers
from regroup.core.diagnosis.stragglers import Pace, Spot, Tally
from regroup.worker.monitor.pacing import Pacer

LOADER = ("in its data loader", "train.py:41")
BACKWARD = ("in backward", "train.py:43")
LOGGING = ("in log()", "train.py:12")
SAVING = ("saving or loading a file", "train.py:50")


def follow(work, seconds, ranks=4, collectives=1, counts_steps=False, seed=0):
    """`work(rank, step, chance)` gives the seconds at each place. The ranks then meet, and share
    `collectives - 1` more, 0.2 s apart. Returns the time and the tally after each round.
    """
    chance, pacers = random.Random(seed), [Pacer() for _ in range(ranks)]
    due, seen = [chance.random() / 4 for _ in pacers], [None] * ranks
    tally, rounds, began, step = Tally(), [], 0.0, 0
    while began < seconds:
        plans = [work(rank, step, chance) for rank in range(ranks)]
        meet_s = max(sum(plan.values()) for plan in plans)
        ended = began + meet_s + 0.2 * (collectives - 1)
        while (now := min(due)) < ended:
            rank = due.index(now)
            place, left_s = None, now - began
            for there, spent_s in plans[rank].items():
                place, left_s = there if 0 <= left_s < spent_s else place, left_s - spent_s
            mark = step, place is None
            if now >= began + meet_s:
                place, mark = BACKWARD, (step, 2 + (now - began - meet_s) // 0.2)
            gap_s = chance.uniform(0.175, 0.325)
            pace = pacers[rank].note(gap_s, mark != seen[rank], place, step * counts_steps)
            due[rank], seen[rank] = now + gap_s, mark
            if pace:
                tally = stragglers.note(tally, {rank: pace}, ranks, 0)
                rounds += [] if tally.arrived else [(now, tally)]
        began, step = ended, step + 1
    return rounds


def named(rounds):
    return next(((at, tally.found) for at, tally in rounds if tally.found), (None, None))


def steady_at(rounds):
    return next((at for at, tally in rounds if tally.steady), None)


def slow(who, place, extra_s, step_s=0.05, every=1):
    def work(rank, step, chance):
        plan = {LOADER: 0.0, BACKWARD: step_s * chance.uniform(0.95, 1.05)}
        return plan | {place: plan.get(place, 0) + extra_s * (rank == who and step % every == 0)}

    return work


@pytest.mark.parametrize(
    ("work", "options", "share", "within_s", "where"),
    [
        (slow(1, LOADER, 0.45), {}, 0.9, 15, "in its data loader, at train.py:41"),
        (slow(1, LOGGING, 0.4, 0), {}, 1, 15, "in log(), at train.py:12"),
        (slow(1, BACKWARD, 0.05), {}, 0.5, 40, "in backward, at train.py:43"),
        (slow(1, LOGGING, 2.7, 0.3), {}, 0.9, 50, "in log(), at train.py:12"),
        (slow(1, BACKWARD, 1.5, 1.5), {}, 0.5, 120, "in backward, at train.py:43"),
        (slow(1, LOADER, 3, 0.2, every=8), {}, 0.65, 60, "in its data loader, at train.py:41"),
        (
            slow(1, LOADER, 10),
            {"collectives": 51, "counts_steps": True},
            0.5,
            120,
            "in its data loader, at train.py:41",
        ),
    ],
)
def test_a_slow_rank_is_named_with_its_cost_and_place_and_later_is_steady(
    work, options, share, within_s, where
):
    rounds = follow(work, 500, **options)
    at, found = named(rounds)
    assert (found.rank, found.where) == (1, where) and at < within_s
    assert found.share == pytest.approx(share, abs=0.2)
    assert steady_at(rounds) > max(at, 55)


@pytest.mark.parametrize(
    "work",
    [
        slow(None, LOADER, 0),
        slow(1, BACKWARD, 0.003),
        lambda rank, step, chance: {LOADER: 0.2, BACKWARD: 0.01},
        slow(0, SAVING, 60, every=2000),
        slow(0, SAVING, 3, 0.1, every=200),
        slow(1, SAVING, 60, 3, every=40),
        lambda rank, step, chance: {BACKWARD: chance.uniform(1, 5)},
    ],
)
def test_even_ranks_pauses_and_uneven_batches_name_nobody(work):
    assert named(follow(work, 1500, ranks=2)) == (None, None)


def test_rank_0_is_steady_only_if_it_is_slow_at_what_the_others_do_too():
    logging = follow(slow(0, LOGGING, 0.5, every=10), 400)
    assert named(logging)[1].where == "in log(), at train.py:12" and not steady_at(logging)
    assert steady_at(follow(slow(0, BACKWARD, 0.1), 200))


def test_a_slow_spell_is_named_but_is_not_steady():
    def work(rank, step, chance):
        return {BACKWARD: 0.05 + 0.45 * (rank == 1 and step % 700 < 60)}

    rounds = follow(work, 600)
    assert named(rounds)[1].rank == 1 and not steady_at(rounds)


def test_a_rank_that_slows_down_after_an_hour_is_found():
    rounds = follow(lambda rank, step, _: {BACKWARD: 0.9 if rank and step > 9000 else 0.4}, 4200, 2)
    assert 3600 < named(rounds)[0] <= steady_at(rounds)


@pytest.mark.parametrize("transfers", [False, True])
def test_a_pipelines_heavy_stage_is_named_but_is_never_steady(transfers):
    tally = Tally()
    paces = {r: Pace(20, 2 if r == 2 else 14, 5.0, moves=20, transfers=transfers) for r in range(4)}
    for _ in range(100):
        tally = stragglers.note(tally, paces, 4, 0)
    assert tally.found.rank == 2 and tally.steady != transfers


@pytest.mark.parametrize(("loading", "share"), [(0, 0.9), (10, 0.5), (19, None)])
def test_a_rank_loses_no_more_than_its_own_loader_has_to_spare(loading, share):
    paces = {0: Pace(20, 18, 5.0, moves=20, loading=loading), 1: Pace(20, 0, 5.0, moves=20)}
    tally = Tally()
    for _ in range(100):
        tally = stragglers.note(tally, paces, 2, 0)
    assert (tally.found and tally.found.share) == share


def test_a_pace_stays_small_however_many_lines_a_rank_runs():
    pacer = Pacer()
    places = ((f"in {n:040}()", f"{n:040}:99999") for n in range(4000))
    paces = [pace for place in places if (pace := pacer.note(0.25, True, place, 0))]
    assert max(len(msgspec.msgpack.encode(pace)) for pace in paces) < 600


def test_the_straggler_among_32768_ranks_from_two_ranks_spots_a_node():
    usual = Pace(20, 18, 5.0, moves=20, spots=(Spot(*BACKWARD, 10),))
    odd = Pace(20, 0, 5.0, moves=20, spots=(Spot(*LOADER, 90), Spot(*BACKWARD, 10)))
    tally = Tally()
    for first in range(0, 32768, 8):
        paces = stragglers.thinned(
            {r: odd if r == 20003 else usual for r in range(first, first + 8)}
        )
        assert sum(bool(pace.spots) for pace in paces.values()) == 2 and tally.found is None
        tally = stragglers.note(tally, paces, 32768, 0)
    assert (tally.found.rank, tally.found.where) == (20003, "in its data loader, at train.py:41")
