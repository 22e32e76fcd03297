"""The room for snapshots, with cgroups laid out as the kernel's documentation has them."""

import errno
import os
from types import SimpleNamespace

import psutil
import pytest

from regroup.process import allocation, cgroups, linux, memory

MB = 1 << 20
HOST = 64_000 * MB
NO_V1_LIMIT = 9223372036854771712
V2 = "30 23 0:26 {} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = "40 36 0:36 {} /sys/fs/cgroup/memory rw,relatime - cgroup cgroup rw,memory\n"
OTHERS = (
    "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
    "37 36 0:33 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
)


@pytest.fixture
def room_in(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST))

    def room_mb(own, mounts, folders):
        files = {"proc/self/cgroup": own, "proc/self/mountinfo": OTHERS + mounts}
        for folder, contents in folders.items():
            files |= {f"sys/fs/cgroup/{folder}/memory.{k}": v for k, v in contents.items()}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return allocation.available(tmp_path) / MB

    return room_mb


def stat(**sizes):
    return "\n".join(f"{name} {size * MB}" for name, size in sizes.items())


def v2(limit, used, high=None, **sizes):
    limit, high = (size * MB if size else "max" for size in (limit, high))
    return {"max": limit, "high": high, "current": used * MB, "stat": stat(**sizes)}


def v1(limit, used, **sizes):
    limit = limit * MB if limit else NO_V1_LIMIT
    return {"limit_in_bytes": limit, "usage_in_bytes": used * MB, "stat": stat(**sizes)}


def test_with_no_lower_limit_it_is_the_hosts(room_in, tmp_path):
    assert allocation.available(tmp_path) == HOST
    assert room_in("0::/a/b", V2.format("/"), {"a": v2(10**6, 5), "a/b": v2(None, 5)}) == HOST / MB


def test_cached_files_are_room_and_memfds_are_not(room_in):
    job = v2(1000, 900, anon=100, file=800, shmem=500, active_file=100, inactive_file=200)
    assert room_in("0::/job", V2.format("/"), {"job": job}) == 400
    job = v1(1000, 900, total_cache=800, total_shmem=500, inactive_file=1, total_inactive_file=300)
    assert room_in("4:memory:/job", V1.format("/"), {"memory/job": job}) == 400


def test_the_tightest_ancestor_counts(room_in):
    folders = {"job": v2(4000, 3900), "job/step": v2(1000, 200), "job/step/task": v2(None, 200)}
    assert room_in("0::/job/step/task", V2.format("/"), folders) == 100
    assert room_in("0::/job/step/task", V2.format("/"), {"job": v2(4000, 3900, high=3000)}) == 0


def test_version_1_beside_an_empty_version_2(room_in):
    own, unified = "4:memory:/job/step\n1:cpu:/\n0::/", V2.replace("cgroup rw", "cgroup/unified rw")
    mounts = V1.format("/") + unified.format("/")
    folders = {"memory/job": v1(4000, 3900), "memory/job/step": v1(None, 200)}
    assert room_in(own, mounts, folders) == 100
    swap = {"memsw.limit_in_bytes": 4000 * MB, "memsw.usage_in_bytes": 3950 * MB}
    assert room_in(own, mounts, {"memory/job": swap}) == 50
    assert room_in(own, mounts, {"memory/job": {"use_hierarchy": 0}}) == HOST / MB


@pytest.mark.parametrize(("own", "top"), [("/", "/"), ("/pod/a", "/pod/a"), ("/pod/a", "/")])
def test_a_containers_root(room_in, own, top):
    assert room_in(f"0::{own}", V2.format(top), {".": v2(500, 200)}) == 300


def test_limits_inside_and_above_a_container(room_in):
    own, mount = "4:memory:/pod a/inner", V1.format("/pod\\040a")
    folders = {"memory": v1(None, 300, hierarchical_memory_limit=900), "memory/inner": v1(None, 9)}
    assert room_in(own, mount, folders) == 600
    assert room_in(own, mount, {"memory/inner": v1(100, 9)}) == 91


@pytest.mark.parametrize(("size", "needed"), [(1, 129), (300, 600), (5000, 6024)])
def test_the_job_keeps_its_headroom(monkeypatch, size, needed):
    monkeypatch.setattr(allocation, "available", lambda: needed * MB)
    assert allocation.has_room(size * MB) and not allocation.has_room(size * MB + 1)


@pytest.fixture
def buffer():
    fd = linux.memfd("test")
    os.pwrite(fd, b"8 bytes.", 32)
    yield fd
    os.close(fd)


def test_a_buffer_grows_into_just_enough_room(monkeypatch, buffer):
    monkeypatch.setattr(
        allocation, "available", lambda: 149 * MB - os.fstat(buffer).st_blocks * 512
    )
    with allocation.reserve(memory.path_of(buffer), 20 * MB + 1) as mapped:
        assert len(mapped) == 20 * MB + 1 and mapped[32:40] == b"8 bytes."
    monkeypatch.setattr(allocation, "available", lambda: 0)
    with allocation.reserve(memory.path_of(buffer), MB) as mapped:
        assert len(mapped) == 20 * MB + 1


def test_ranks_that_grow_at_once_stop_and_give_it_back(monkeypatch, buffer):
    seen, blocks = [], os.fstat(buffer).st_blocks

    def with_eight_ranks():
        seen.append(200 * MB - 8 * os.fstat(buffer).st_size)
        return seen[-1]

    monkeypatch.setattr(allocation, "available", with_eight_ranks)
    with pytest.raises(OSError) as raised:
        allocation.reserve(memory.path_of(buffer), 40 * MB)
    assert raised.value.errno == errno.ENOMEM and 100 * MB < min(seen) < 190 * MB
    assert os.pread(buffer, 100, 32) == b"8 bytes." and os.fstat(buffer).st_blocks == blocks


def test_cpu_quotas_of_both_versions(tmp_path):
    files = {
        "proc/self/cgroup": "0::/job/rank\n3:cpu,cpuacct:/job",
        "proc/self/mountinfo": OTHERS + V2.format("/"),
        "sys/fs/cgroup/job/rank/cpu.max": "max 100000",
        "sys/fs/cgroup/job/cpu.max": "250000 100000",
        "sys/fs/cgroup/cpu/job/cpu.cfs_quota_us": "400000",
        "sys/fs/cgroup/cpu/job/cpu.cfs_period_us": "100000",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1",
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert sorted(cgroups.quotas(tmp_path)) == [2.5, 4]
