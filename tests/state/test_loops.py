"""Scripts with several loops: whose snapshot each gets, and what they leave in memory."""

from pathlib import Path

import pytest
import torch

import regroup
from regroup.state import resuming
from regroup.state.checkpoint import choosing
from regroup.torch_compat import flag

FOLDS = """
import torch, regroup
def train(fold):
    kept = {"w": torch.zeros(1)}
    for step in regroup.State(kept=kept).steps(6, every=1, **eval(os.environ["LOOP"])):
        if (ATTEMPT, fold, step) == (0, 2, 4):
            os._exit(1)
        kept["w"] += fold + 1
        if step == 4 and "BREAKS" in os.environ:
            break
    return kept["w"].item()
for fold in range(3):
    if not (FACTS / f"fold{fold}").exists():
        if (ATTEMPT, fold) == (0, 1) and "BREAKS" in os.environ:
            os._exit(1)
        mark(f"fold{fold}", train(fold))
"""


@pytest.mark.parametrize("loop", ['dict(name=f"fold-{fold}")', 'dict(directory=f"kept{fold}")'])
def test_folds_that_are_skipped_on_a_restart_leave_the_next_its_own_state(jobs, loop):
    job = jobs.run(FOLDS, ranks=1, restarts=1, env={"LOOP": loop}).ends(0)
    assert [job.fact(f"fold{fold}") for fold in range(3)] == [6, 12, 18]
    [resume] = job.report["resumes"]
    assert (resume["step"], resume["source"], resume["redone_steps"]) == (4, "memory", 0)


@pytest.mark.parametrize("env", [{}, {"BREAKS": "1"}], ids=["in a fold", "after a break"])
def test_folds_that_cannot_be_told_apart_are_refused(jobs, env):
    job = jobs.run(FOLDS, ranks=1, restarts=3, env={"LOOP": "{}", **env}).ends(1)
    assert "a name of its own" in job.incidents[-1]["summary"] and len(job.incidents) == 2
    assert not job.has("fold1" if env else "fold2")


def test_finished_loops_give_their_memory_and_their_writers_back(jobs):
    job = jobs.run(
        """
        import torch, regroup
        for directory in (None, "kept"):
            for k in range(8):
                state = regroup.State(kept={"w": torch.zeros(5 * 10**6)})
                for step in state.steps(2, every=1, directory=directory, name=f"{directory}-{k}"):
                    pass
        mark("done"), until("go")
        """,
        ranks=1,
    )
    job.fact("done")
    buffers = [
        fd for fd in Path(f"/proc/{job.pid}/fd").iterdir() if "snapshot" in str(fd.readlink())
    ]
    assert sum(buffer.stat().st_size for buffer in buffers) < 3.1 * 20e6
    job.wait_for(lambda: len(job.named("writer")) == 1, "the earlier writers to go")
    job.tell("go")
    assert job.ends(0).err.count("memory of finished loops") == 1


def test_a_restart_that_passes_through_other_loops_keeps_the_main_ones_checkpoints(jobs):
    jobs.run(
        """
        import regroup
        state = regroup.State(kept={})
        state.restore("base")
        list(state.steps(2, directory="kept", keep=1))
        for stop in (3, 4, 5, 9):
            for step in state.steps(stop, every=1, directory="kept", save_every=99, keep=99):
                assert ATTEMPT or step < 7
        """,
        ranks=1,
        restarts=1,
    ).ends(0)
    assert [path.name[-1] for path in sorted(jobs.folder.glob("*/step-*"))] == list("234579")


def test_restarts_in_place_know_their_call_and_a_state_that_outlives_them(jobs):
    job = jobs.run(
        """
        import regroup
        outer = {"sum": 0}
        state = regroup.State(kept=outer)
        @regroup.restartable
        def phase(stop):
            for step in state.steps(stop, every=1):
                outer["sum"] += 1
                assert (regroup.attempt(), step) != (0, 8)
        @regroup.restartable
        def fold(k):
            kept = {"sum": 0}
            for step in regroup.State(kept=kept).steps(5, every=1):
                kept["sum"] += k
            assert (regroup.attempt(), k) != (1, 2)
            return kept["sum"]
        phase(5), phase(10)
        mark("sums", [outer["sum"], *[fold(k) for k in (1, 2, 3)]])
        """,
        ranks=1,
        restarts=2,
    ).ends(0)
    assert job.fact("sums") == [10, 5, 10, 15]
    assert [resume["step"] for resume in job.report["resumes"]] == [8, 5]


def test_a_loop_that_a_restart_has_skipped_is_not_taken_for_the_next_calls(jobs):
    job = jobs.run(
        """
        import regroup
        def train(k):
            kept = {"sum": 0}
            for step in regroup.State(kept=kept).steps(5, every=1):
                kept["sum"] += k
                assert (regroup.attempt(), k, step) != (0, 10, 3)
            return kept["sum"]
        @regroup.restartable
        def fold(k):
            if not (FACTS / f"sum{k}").exists():
                mark(f"sum{k}", train(k))
            train(10 * k)
        for k in (1, 2):
            fold(k)
        """,
        ranks=1,
        restarts=1,
    ).ends(0)
    assert (job.fact("sum1"), job.fact("sum2")) == (5, 10)


def run(*loops, first=0):
    """One State through these loops. Returns the steps that each took."""
    flag.renew()
    kept = {"sum": first}
    state, taken = regroup.State(kept=kept), []
    for stop, options in loops:
        taken.append([])
        for step in state.steps(stop, **options):
            kept["sum"] += 1
            taken[-1].append(step)
    assert kept["sum"] == state.step
    return taken


def test_a_second_loops_directory_is_resumed_from(tmp_path, capsys):
    first, second = {"directory": tmp_path / "a"}, {"directory": tmp_path / "b"}
    run((2, first), (4, second))
    assert run((2, first), (6, second)) == [[], [4, 5]]
    said = capsys.readouterr().err
    assert "from step 4 on disk" in said and "already at or past stop=2" in said


def test_folds_that_share_a_directory_with_no_names_are_refused(tmp_path):
    taken = []
    with pytest.raises(regroup.StateError, match="train nothing; give each loop"):
        for stop in (2, 4, 4):
            taken += run((stop, {"directory": tmp_path}))
    assert taken == [[0, 1], [2, 3]]


def test_keep_every_has_its_checkpoints_written(tmp_path):
    run((9, {"directory": tmp_path, "keep": 1, "keep_every": 4}))
    assert [path.name[-1] for path in sorted(tmp_path.glob("step-*"))] == ["4", "8", "9"]


def test_named_loops_share_a_directory(tmp_path):
    a, b = ({"directory": tmp_path, "name": name} for name in ("a", "lr=1/2"))
    assert (run((2, a)), run((3, b)), run((3, a))) == ([[0, 1]], [[0, 1, 2]], [[2]])
    assert sorted(path.parent.name for path in tmp_path.glob("*/step-00000003")) == [
        "a",
        "lr=1%2F2",
    ]


def test_what_would_pass_over_steps_or_checkpoints_is_refused(tmp_path):
    with pytest.raises(regroup.StateError, match="make a State for each loop"):
        run((2, {"name": "a"}), (2, {"name": "b"}))
    run((2, {"directory": tmp_path}))
    with pytest.raises(regroup.StateError, match="a loop with no name"):
        run((4, {"directory": tmp_path, "name": "a"}))
    with pytest.raises(regroup.StateError, match="checkpoint"):
        run((4, {"directory": tmp_path / "step-00000002"}))
    state = regroup.State(kept={"w": torch.ones(1)})
    state.restore()
    with pytest.raises(regroup.StateError, match=r"give state\.restore the loop's name"):
        next(state.steps(1, name="a"))


@pytest.mark.parametrize("interrupted", [(choosing, "newest"), (resuming, "restore")])
def test_a_trained_state_does_not_pass_for_new_after_an_abort_in_its_restore(
    tmp_path, monkeypatch, interrupted
):
    def abort(*_):
        raise regroup.Aborted("a second fault")

    state = regroup.State(kept={"w": torch.ones(1)})
    assert list(state.steps(3, directory=tmp_path / "saved")) == [0, 1, 2]
    with monkeypatch.context() as patch, pytest.raises(regroup.Aborted):
        patch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
        patch.setattr(*interrupted, abort)
        state.restore(tmp_path / "saved")
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "2")
    with pytest.raises(regroup.StateError, match="trained for 3 steps before the restart"):
        state.restore(tmp_path / "empty")


@pytest.mark.parametrize(
    "bad", [{"name": 3}, {"name": ""}, {"name": ".."}, {"on_nan": "stop"}, {"keep_every": 0}]
)
def test_a_bad_argument_is_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        regroup.State().steps(1, **bad)
