"""The disk's side of `regroup restart --from`."""

import os

import pytest

import regroup
from regroup.core.errors import StateError
from regroup.core.snapshot.generations import Token
from regroup.core.snapshot.manifest import Manifest
from regroup.core.wire.snapshots import BackTo, SnapshotName
from regroup.process import generations, storage
from regroup.state import directories
from regroup.state.capture.placing import Snapshot
from regroup.state.checkpoint import listing, publishing, rollback, writing
from regroup.state.loop import Loop
from regroup.state.settings import Settings
from regroup.worker import identity

OLD, OURS = Token("0123abcd", 0), Token("0123abcd", 1)


@pytest.fixture
def directory(tmp_path):
    kept = {"count": 0}
    for stop in (1, 2, 3):
        for _ in regroup.State(kept=kept).steps(stop, directory=tmp_path):
            kept["count"] += 1
    assert listing.steps_in(tmp_path) == [3, 2, 1]
    return tmp_path


def resumed(directory, first=0):
    loop = Loop({"kept": {"count": -1}}, first=first)
    loop.restore(Settings(directory=directory))
    return loop.step


@pytest.mark.parametrize("renames", [True, False])
def test_later_checkpoints_are_out_of_the_way_and_can_be_brought_back(
    directory, monkeypatch, renames
):
    if not renames:
        monkeypatch.setattr(storage, "rename", lambda source, target: False)
    names = rollback.set_aside(directory, 1, OURS)
    assert len(names) == 2 and resumed(directory) == 1
    (directory / names[1]).rename(directory / listing.name_of(3))
    assert resumed(directory) == 3


def test_a_trainers_own_checkpoint_does_not_undo_it(directory):
    assert resumed(directory, first=9) == 9
    rollback.set_aside(directory, 1, OURS)
    assert resumed(directory, first=9) == 1


def test_a_writer_that_is_still_at_work_cannot_commit(directory):
    draft = writing.draft_of(directory, 3, str(OLD))
    (directory / listing.name_of(3)).rename(draft)
    rollback.set_aside(directory, 1, OURS)
    with pytest.raises(OSError):
        publishing.move(draft, directory / listing.name_of(3), {}, storage.unheard)
    with pytest.raises(StateError):
        generations.check(directory, OLD)
    assert resumed(directory) == 1


def test_one_that_fails_half_way_changes_nothing(directory, monkeypatch):
    def move(source, *rest, move=publishing.move):
        if source.name == listing.name_of(3):
            raise OSError("no")
        move(source, *rest)

    before = sorted(directory.iterdir())
    monkeypatch.setattr(publishing, "move", move)
    with pytest.raises(OSError):
        rollback.set_aside(directory, 1, OURS)
    assert sorted(directory.iterdir()) == before


def test_a_damaged_checkpoint_is_refused(directory):
    next((directory / listing.name_of(1)).glob("*.distcp")).unlink()
    (directory / listing.name_of(1) / "rank-0.json").unlink()
    with pytest.raises(StateError, match="damaged"):
        rollback.set_aside(directory, 1, OURS)
    assert listing.steps_in(directory) == [3, 2, 1]
    generations.check(directory, OLD)


def test_a_folder_that_is_new_at_each_start_goes_back_to_the_old_one(tmp_path):
    old, new = (tmp_path / "2027-01-05" / time for time in ("03-15-00", "04-00-59"))
    back_to = BackTo(10, os.fsencode(old), 0)
    assert directories.to_resume_from(new, back_to) == old
    assert directories.to_resume_from(tmp_path, back_to) == tmp_path


def test_a_later_checkpoint_is_taken_only_if_the_job_has_written_it_since(tmp_path, monkeypatch):
    def of_attempt(number):
        name = None if number is None else SnapshotName("0/0", number, 11)
        return Snapshot(1, {0: Manifest(11, {}, (), (), name=name)}, None)

    monkeypatch.setattr(identity, "attempt", lambda: 4)
    back_to = BackTo(10, os.fsencode(tmp_path), 2)
    directories.check_rollback(back_to, tmp_path, of_attempt(3))
    for found in (None, *map(of_attempt, (2, 4, None))):
        with pytest.raises(StateError, match="rolled back to step 10"):
            directories.check_rollback(back_to, tmp_path, found)
