"""Checkpoints on mocks of NFS and of Mountpoint for S3, which follow their manuals and sources."""

import errno
import io
import itertools
import os
import pathlib
import time

import pytest
import torch
from drafts import drafted, is_whole, save

import regroup
from regroup.core import config
from regroup.core.errors import StateError
from regroup.core.snapshot.generations import Token
from regroup.core.wire.snapshots import Checkpoint, Retention
from regroup.process import generations, lock, storage
from regroup.state.checkpoint import choosing, listing, rollback, writing
from regroup.torch_compat import flag


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(config, "READ_AGAIN_S", (0, 0))
    monkeypatch.setattr(config, "WRITE_AGAIN_S", ())
    monkeypatch.setattr(os, "fsync", lambda _: None)


def fail(number):
    raise OSError(number, os.strerror(number))


@pytest.fixture
def mountpoint(monkeypatch):
    """With --allow-delete. Nothing is renamed or changed, and a sync ends a file."""
    open_, unlink, uploads = pathlib.Path.open, pathlib.Path.unlink, {}

    class Upload(io.FileIO):
        ended = False

        def write(self, data):
            return fail(errno.EIO) if self.ended else super().write(data)

        def close(self):
            self.ended |= not self.closed and self.tell() > 0  # An empty one is ended later.
            super().close()

    def opened(path, mode="r", *more, **named):
        if mode != "xb":
            return open_(path, mode, *more, **named) if mode in ("r", "rb") else fail(errno.EPERM)
        uploads[path] = Upload(path, "x")
        return uploads[path]

    def synced(fd):
        for upload in uploads.values():
            upload.ended |= not upload.closed and upload.fileno() == fd

    def unlinked(path, **named):
        unfinished = path.exists() and not (path in uploads and uploads[path].ended)
        return fail(errno.EPERM) if unfinished else unlink(path, **named)

    monkeypatch.setattr(pathlib.Path, "open", opened)
    monkeypatch.setattr(pathlib.Path, "unlink", unlinked)
    monkeypatch.setattr(pathlib.Path, "rename", lambda *_: fail(errno.ENOSYS))
    monkeypatch.setattr(os, "link", lambda *_: fail(errno.EPERM))
    monkeypatch.setattr(os, "fsync", synced), monkeypatch.setattr(os, "fdatasync", synced)


def trained(directory, stop, steps):
    flag.renew()
    kept = {"w": torch.zeros(2000)}
    for step in regroup.State(kept=kept).steps(stop, directory=directory, save_every=1, keep=2):
        kept["w"] += 1
        steps.append(step)
    return kept["w"]


def test_on_mountpoint_a_second_job_resumes_from_large_files(tmp_path, monkeypatch, mountpoint):
    monkeypatch.setattr(storage, "_SYNC_BYTES", 2000)
    trained(tmp_path, 3, steps := [])
    assert (trained(tmp_path, 5, steps) == 5).all() and steps == [0, 1, 2, 3, 4]
    assert sorted(os.listdir(tmp_path)) == [".regroup.lock", "step-00000004", "step-00000005"]
    assert not list(tmp_path.glob("*/.committing*"))


def test_a_checkpoint_that_was_handed_on_is_read_though_it_is_not_listed(tmp_path, monkeypatch):
    trained(tmp_path, 3, [])
    names_in, handed_on = storage.names_in, Checkpoint(3, str(tmp_path))
    monkeypatch.setattr(storage, "names_in", lambda at: names_in(at) - {listing.name_of(3)})
    assert choosing.newest(tmp_path, 0, None).step == 2
    assert choosing.newest(tmp_path, 0, None, handed_on=handed_on).step == 3
    assert choosing.newest(tmp_path, 4, None, handed_on=handed_on) is None
    assert choosing.newest(tmp_path, 0, None, handed_on=Checkpoint(3, "other")).step == 2


def test_storage_that_cannot_delete_is_refused_before_the_first_step(tmp_path, monkeypatch):
    monkeypatch.setattr(pathlib.Path, "unlink", lambda *_, **__: fail(errno.EPERM))
    with pytest.raises(StateError, match=r"files cannot be deleted there .*--allow-delete"):
        trained(tmp_path, 3, steps := [])
    assert steps == []
    monkeypatch.undo()
    lock.release(lock.acquire(str(tmp_path)))


@pytest.mark.parametrize("number", [errno.EROFS, errno.EACCES, errno.ENOSPC, errno.EIO])
def test_only_a_lasting_refusal_to_write_keeps_a_job_from_starting(tmp_path, monkeypatch, number):
    lock.release(lock.acquire(str(tmp_path)))
    really_open = pathlib.Path.open

    def refuse(path, *arguments, **options):
        if not path.is_relative_to(tmp_path):
            return really_open(path, *arguments, **options)
        fail(errno.EEXIST if path.exists() else number)

    monkeypatch.setattr(pathlib.Path, "open", refuse)
    if number in (errno.EROFS, errno.EACCES):
        with pytest.raises(StateError, match=r"files cannot be created there .*; mount it for"):
            lock.acquire(str(tmp_path))
    else:
        lock.release(lock.acquire(str(tmp_path)))


@pytest.mark.parametrize("second_name", [b"\0", b"\xff"])
def test_two_clients_of_an_object_store_never_both_commit(
    tmp_path, monkeypatch, mountpoint, second_name
):
    """Both create the claim as new. The second comes at each point of the first's commit."""
    touch, names_in, copy, copied = storage.touch, storage.names_in, storage.copy, []
    point, name = -1, b"\x80"

    def interrupted(call):
        def wrapper(*arguments):
            nonlocal point, name
            if (point := point - 1) == -1:
                name = second_name
                writing.commit_if_complete(draft, 2, Retention())
                name = b"\x80"
            return call(*arguments)

        return wrapper

    monkeypatch.setattr(config, "SHOW_FILES_S", 0)
    monkeypatch.setattr(os, "urandom", lambda count: name * count)
    monkeypatch.setattr(storage, "touch", interrupted(lambda path: touch(path) or True))
    monkeypatch.setattr(storage, "names_in", interrupted(names_in))
    monkeypatch.setattr(storage, "copy", interrupted(lambda *a: copied.append(a[1]) or copy(*a)))
    for first in itertools.count():
        draft, point = drafted(directory := tmp_path / str(first), 1, ranks=2), first
        writing.commit_if_complete(draft, 2, Retention())
        if point >= 0:
            break
        assert len(copied) == len(set(copied)) and is_whole(directory, 1)
    assert first > 10


def cached_as_absent(monkeypatch, path):
    """As on NFS: it shows once somebody has waited, and then opened or listed its folder."""
    hidden, waits = path.rename(path.with_name("hidden")), []

    def revalidating(call):
        def wrapper(target, *more, **named):
            if waits and str(target) == str(path.parent) and hidden.exists():
                hidden.rename(path)
            return call(target, *more, **named)

        return wrapper

    def sleep(_):
        waits.append(1)
        assert len(waits) == 1, "it waits for the cache to run out"

    monkeypatch.setattr(config, "SHOW_FILES_S", 3600), monkeypatch.setattr(time, "sleep", sleep)
    for call in ("open", "listdir"):
        monkeypatch.setattr(os, call, revalidating(getattr(os, call)))


@pytest.mark.parametrize("name", ["", "rank-1.json", "__1_0.distcp"])
def test_a_commit_does_not_wait_for_the_cache_of_nfs_to_run_out(tmp_path, monkeypatch, name):
    draft = drafted(tmp_path, 1, ranks=2)
    cached_as_absent(monkeypatch, draft / name)
    assert writing.commit_if_complete(draft, 2, Retention(), patient=True) and is_whole(tmp_path, 1)


@pytest.mark.parametrize("name", ["", "regroup.json", "rank-1.json", "__1_0.distcp"])
def test_nor_does_a_resume(tmp_path, monkeypatch, name):
    save(tmp_path, 1, ranks=2)
    cached_as_absent(monkeypatch, tmp_path / "step-00000001" / name)
    assert is_whole(tmp_path, 1, awaited=not name)


def a_restart(directory):
    fd = lock.acquire(str(directory), "job")
    generations.begin(directory, Token("0123abcd", 2))
    found = (
        lock.is_current(fd, str(directory)),
        rollback.is_marked(directory),
        listing.steps_in(directory),
        bool(listing.looks_whole(directory / "step-00000001", 1)),
        is_whole(directory, 1),
    )
    lock.release(fd)
    return found


@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE])
def test_no_single_failed_read_changes_a_restart(tmp_path, monkeypatch, number):
    save(tmp_path, 1, 2, ranks=2)
    (tmp_path / rollback.MARK).touch(), (tmp_path / "step-00000002/.committing").touch()
    os.truncate(tmp_path / "step-00000002/regroup.json", 9)  # An object store's, half copied.
    left = -1

    def flaky(call):
        def wrapper(*arguments, **named):
            nonlocal left
            return fail(number) if (left := left - 1) == -1 else call(*arguments, **named)

        return wrapper

    for name in ("open", "stat", "lstat", "fstat", "listdir", "preadv"):
        monkeypatch.setattr(os, name, flaky(getattr(os, name)))
    for point in itertools.count():
        left = point
        found, unreached, left = a_restart(tmp_path), left >= 0, -1
        assert found == (True, True, [1], True, True), point
        if unreached:
            break
    assert point > 30


def test_two_containers_with_one_pid_try_the_storage_under_two_names(tmp_path, monkeypatch):
    names, touch = [], storage.touch
    monkeypatch.setattr(storage, "touch", lambda path: names.append(path.name) or touch(path))
    storage.check_usable(tmp_path), storage.check_usable(tmp_path)
    assert len(set(names)) == 2 and not os.listdir(tmp_path)
