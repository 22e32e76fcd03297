"""The tests' real etcd and network namespaces, for as long as a block lasts."""

import importlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from benchmarks.harness import BenchmarkError

sys.path.append(str(Path(__file__).parent.parent / "tests"))  # It is not a package.
_servers = importlib.import_module("servers")

free_port = _servers.free_port


@contextmanager
def etcd(folder: Path | None = None, members: int = 1, network: Any = None) -> Iterator[Any]:
    if not shutil.which("etcd"):
        raise BenchmarkError(f"it {_servers.NO_ETCD}")
    with (
        tempfile.TemporaryDirectory(prefix="bench-") as spare,
        closing(_servers.Etcd(folder or Path(spare), members, network=network)) as cluster,
    ):
        yield cluster


@contextmanager
def network(hosts: int) -> Iterator[Any]:
    if not _servers.Network.is_possible():
        raise BenchmarkError(f"it {_servers.NO_NETWORK}")
    with closing(_servers.Network(hosts)) as lan:
        yield lan
