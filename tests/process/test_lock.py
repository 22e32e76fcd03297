"""The lock on a directory of checkpoints."""

import errno
import fcntl
import itertools
import os
import shutil
import time

import pytest

from regroup.core import config
from regroup.core.errors import StateError
from regroup.process import lock


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(config, "STRANGERS_LOCK_S", 0)
    monkeypatch.setattr(config, "READ_AGAIN_S", (0, 0))


@pytest.mark.parametrize(
    ("holder", "other"), [("a", "b"), ("b", "a"), ("", "b"), ("a", ""), ("", "")]
)
def test_a_stranger_is_refused_though_it_has_the_same_pid(tmp_path, holder, other):
    fd = lock.acquire(str(tmp_path), holder)
    with pytest.raises(StateError, match="another live job"):
        lock.acquire(str(tmp_path), other)
    lock.release(fd)
    lock.release(lock.acquire(str(tmp_path), other))
    assert os.listdir(tmp_path) == [".regroup.lock"]


def at_request(monkeypatch, number, act):
    """Calls `act` just before that request for a lock. Returns a list of what it has returned."""
    turns, real, results = itertools.count(), fcntl.fcntl, []

    def request(*arguments):
        if next(turns) == number:
            results.append(act())
        return real(*arguments)

    monkeypatch.setattr(fcntl, "fcntl", request)
    return results


def attempt(directory, job):
    try:
        return lock.acquire(str(directory), job)
    except StateError:
        return "refused"


@pytest.mark.parametrize("number", range(6))
def test_a_job_never_waits_for_itself_whatever_the_file_shows(tmp_path, monkeypatch, number):
    """A cache, or an object store that changes no file, may show an earlier release's signature."""
    (tmp_path / ".regroup.lock").write_text("an earlier job")
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it has waited"))
    second = at_request(monkeypatch, number, lambda: lock.acquire(str(tmp_path), "job"))
    first = lock.acquire(str(tmp_path), "job")
    held = [fd for fd in (first, *second) if fd is not None]
    assert second and held and lock.acquire(str(tmp_path), "job") is None
    for fd in held:
        lock.release(fd)


@pytest.mark.parametrize("number", range(6))
def test_of_two_jobs_that_start_at_once_one_gets_it(tmp_path, monkeypatch, number):
    second = at_request(monkeypatch, number, lambda: attempt(tmp_path, "b"))
    results = [attempt(tmp_path, "a"), *second]
    results.remove("refused")
    lock.release(*results)


@pytest.mark.parametrize("number", range(4))
def test_a_stranger_that_tries_does_not_keep_the_holders_nodes_out(tmp_path, monkeypatch, number):
    fd = lock.acquire(str(tmp_path), "a")
    own = at_request(monkeypatch, number, lambda: attempt(tmp_path, "a"))
    assert attempt(tmp_path, "b") == "refused" and own == [None]
    lock.release(fd)


@pytest.mark.parametrize("number", range(3))
def test_a_request_that_fails_once_lets_no_stranger_in(tmp_path, monkeypatch, number):
    def fail():
        raise OSError(errno.EIO, "")

    fd = lock.acquire(str(tmp_path), "a")
    at_request(monkeypatch, number, fail)
    with pytest.raises(StateError, match="another live job"):
        lock.acquire(str(tmp_path), "b")
    lock.release(fd)


def test_storage_with_no_locks_is_used_all_the_same(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "")

    monkeypatch.setattr(fcntl, "fcntl", refuse)
    lock.release(lock.acquire(str(tmp_path), "job"))


@pytest.mark.parametrize("name", ["its name", ""], ids=["regroup", "torchrun"])
def test_a_live_job_of_an_earlier_release_is_a_stranger(tmp_path, name):
    with (tmp_path / ".regroup.lock").open("w") as file:
        file.write(name), file.flush(), fcntl.flock(file, fcntl.LOCK_EX)
        assert attempt(tmp_path, "job") == "refused"
        fcntl.flock(file, fcntl.LOCK_UN)
    lock.release(lock.acquire(str(tmp_path), "job"))


def test_a_file_is_no_directory(tmp_path):
    (tmp_path / "kept").touch()
    with pytest.raises(StateError, match="it is no directory; name another"):
        lock.acquire(str(tmp_path / "kept"))


def test_a_lock_whose_file_has_gone_is_not_current(tmp_path):
    directory = str(tmp_path / "kept")
    old = lock.acquire(directory, "job")
    assert lock.is_current(old, directory)
    shutil.rmtree(directory)
    assert not lock.is_current(old, directory)
    new = lock.acquire(directory, "job")
    assert lock.is_current(new, directory) and not lock.is_current(old, directory)
    lock.release(old), lock.release(new)
