"""This user's running jobs: to find, and to ask."""

import itertools
import os
import sys
from typing import BinaryIO

import psutil

from regroup.core import config
from regroup.core.spec import Refusal
from regroup.core.status import JobStatus, Query
from regroup.process import channel, tree

LISTED = "`regroup status` lists their pids"


def every() -> dict[str, JobStatus]:
    """By address."""
    jobs = {}
    for pid, address in channel.jobs_of_this_user().items():
        if job := ask(address, Query()):
            jobs[address] = job
        else:
            print(f"regroup: {_silent(pid)}", file=sys.stderr)
    return jobs


def named(name: str, several: bool = False, by_prefix: bool = True) -> dict[str, JobStatus]:
    """The job with this pid, run id or beginning of a run id, if there is one.

    The pid may be that of the `regroup exec` above it, which is the one that a shell's `$!` gives.
    """
    addresses = {str(pid): address for pid, address in channel.jobs_of_this_user().items()}
    if name in addresses:
        if job := ask(addresses[name], Query()):
            return {addresses[name]: job}
        raise Refusal(_silent(name), 1)
    jobs = {address: job for address in addresses.values() if (job := ask(address, Query()))}
    exact = {address: job for address, job in jobs.items() if job.run_id == name}
    if not exact and _is_exec(name):
        exact = _below(name, addresses, jobs)
    begun = {address: job for address, job in jobs.items() if job.run_id.startswith(name)}
    chosen = exact if exact or not by_prefix else begun
    if len(chosen) > 1 and not several:
        raise Refusal(f"several of your jobs match {name!r}; {LISTED}", 1)
    return chosen


def _is_exec(name: str) -> bool:
    """No other pid will do: every job is below pid 1, and a run id may begin with a 1."""
    try:
        words = psutil.Process(int(name)).cmdline()
    except (ValueError, OverflowError, psutil.Error):
        return False
    return ("regroup", "exec") in itertools.pairwise(map(os.path.basename, words))


def _below(pid: str, addresses: dict[str, str], jobs: dict[str, JobStatus]) -> dict[str, JobStatus]:
    found = [str(one.pid) for one in tree.descendants(int(pid)) if str(one.pid) in addresses]
    if not found:
        raise Refusal(f"the `regroup exec` of pid {pid} has no launcher running at present", 1)
    for launcher in found:
        if addresses[launcher] not in jobs:
            raise Refusal(_silent(launcher), 1)
    return {addresses[launcher]: jobs[addresses[launcher]] for launcher in found}


def ask(address: str, query: Query, timeout_s: float = config.LIST_JOB_S) -> JobStatus | None:
    taken = _exchange(address, query, timeout_s)
    return taken[0] if taken else None


def open_report(address: str) -> BinaryIO | None:
    taken = _exchange(address, Query(report=True), config.ASK_JOB_S)
    return open(taken[1][0], "rb") if taken and taken[1] else None


def _exchange(address: str, query: Query, timeout_s: float) -> tuple[JobStatus, list[int]] | None:
    try:
        with channel.connect(address, timeout_s) as sock:
            agent = channel.Channel(sock, JobStatus)
            agent.send(query)
            return agent.take()
    except OSError:
        return None


def _silent(pid: object) -> str:
    return f"the job of pid {pid} does not answer; is it suspended?"
