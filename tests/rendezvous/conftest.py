import contextlib
import shutil

import pytest
from nodes import Nodes
from servers import NO_ETCD, NO_NETWORK, Etcd, Network


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def etcd(tmp_path, closing):
    if not shutil.which("etcd"):
        pytest.skip(NO_ETCD)
    return lambda **options: closing(Etcd(tmp_path, **options))


@pytest.fixture
def network(closing):
    if not Network.is_possible():
        pytest.skip(NO_NETWORK)
    return lambda hosts: closing(Network(hosts))


@pytest.fixture
def nodes(closing, jobs):
    """After `closing`, so that launchers end before their servers do."""
    return lambda *parts, **options: Nodes(jobs, parts, **options)
