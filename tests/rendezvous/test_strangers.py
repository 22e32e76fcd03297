"""What does not belong is refused or ignored, and the running job is unharmed."""

import contextlib
import socket
import struct
import subprocess

import msgspec
import psutil
import pytest
from harness import free_port
from nodes import MEETING, TIMEOUT

from regroup.core.spec import ClusterSpec
from regroup.core.wire import protocol as p
from regroup.core.wire import signing
from regroup.core.wire.peers import Flush, PeerMessage, Signed
from regroup.rendezvous import records
from regroup.rendezvous.backend import entry_key
from regroup.rendezvous.client import connect

SECRET = {"REGROUP_SECRET": "open sesame"}


def test_launchers_that_do_not_belong_are_told_why(nodes, jobs):
    (jobs.folder / "secret").write_bytes(b"open sesame\r\n")
    job = nodes("assert 'REGROUP_SECRET' not in os.environ", MEETING, env=SECRET)
    both = job.start(), job.start(env={"REGROUP_SECRET": str(jobs.folder / "secret")})
    job.assignments(0, 2)
    refused = {
        "this node has --nnodes 1:4 and the job has --nnodes 2": job.start("--nnodes=1:4"),
        "--max-restarts 7 and the job has --max-restarts 0": job.start("--max-restarts=7"),
        "the script with other arguments": job.start(arguments=["--lr=2"]),
        "has another REGROUP_SECRET": job.start(env={"REGROUP_SECRET": "guess"}),
    }
    newer = "from regroup.core.wire import protocol\nprotocol.VERSION = 99"
    (jobs.folder / "newer").mkdir()
    (jobs.folder / "newer/sitecustomize.py").write_text(newer)
    refused["speaks regroup's protocol version 99"] = job.start(env={"PYTHONPATH": "newer"})
    for words, node in refused.items():
        assert words in node.ends(1).err
    assert job.end(*both) == []


@pytest.mark.slow
def test_a_node_rank_that_is_used_twice(nodes):
    job = nodes(MEETING, static=True, flags=[TIMEOUT])
    both = job.start(), job.start("--node-rank=1")
    job.assignments(0, 2)
    assert "is --node-rank 0 given twice" in job.start().ends(1).err
    assert "has --node-rank 1 too" in job.start("--node-rank=1").ends(1).err
    assert job.end(*both) == []


@pytest.mark.slow
def test_a_node_that_never_starts_is_named(nodes):
    job = nodes("", nnodes=3, static=True, flags=["--rdzv-conf=timeout=12"])
    for node in (job.start(), job.start("--node-rank=2")):
        assert node.ends(1).err.count("2 of 3 nodes have joined (missing: --node-rank 1)") == 2


@pytest.mark.parametrize("backend", ["c10d", "etcd"])
@pytest.mark.slow
def test_an_endpoint_that_cannot_be_reached(nodes, backend):
    flags = (f"--rdzv-backend={backend}", "--rdzv-conf=join_timeout=10,is_host=0")
    job = nodes("")
    assert "(Connection refused); check the endpoint" in job.start(*flags).ends(1).err


def test_another_protocol_version_is_named():
    cluster = ClusterSpec("tcpstore", (("127.0.0.1", 1),), "id")
    newer = records.read_job_record(
        b'{"protocol": 99, "nonce": "%s", "proof": "", "x": 1}' % (b"0" * 32)
    )
    words = records.objection(cluster, newer)
    assert f"protocol version {p.VERSION}," in words and "speaks version 99" in words
    assert "malformed" in records.objection(cluster, records.read_job_record(b"[]"))


def test_forged_oversized_and_replayed_records_are_ignored_and_counted(nodes):
    script = MEETING.replace(
        "while True:", "import regroup\nfor _ in regroup.State().steps(10**9):"
    )
    job = nodes(script, env=SECRET)
    host, other = job.several(2)
    job.assignments(0, 2)
    cluster = ClusterSpec("tcpstore", (("127.0.0.1", job.port),), job.id)
    backend = connect(cluster)
    nonce = records.read_job_record(backend.get("charter")).nonce
    wrong, log, box = signing.job_key(b"guess", job.id, nonce), f"{nonce}/log", f"{nonce}/facts/1"
    free = next(number for number in range(99) if not backend.get(entry_key(log, number)))
    forged = records.pack(
        wrong, entry_key(log, free), records.StoredEntry((p.Finish("failed", 9),), 0)
    )
    junk = [forged, backend.get(entry_key(log, free - 1)), b"\xc1", b"x" * (2 << 20)]
    for number, value in enumerate(junk, free):
        assert backend.compare_and_set(entry_key(log, number), None, value) == value
        backend.post(box, [value])

    ports = {c.laddr.port for c in psutil.Process(other.pid).net_connections() if not c.raddr}
    want = msgspec.msgpack.encode(PeerMessage("me", 0, "", Flush(), number=1))
    body = msgspec.msgpack.encode(Signed(signing.sign(wrong, "any", want)))
    answers = []
    for port in ports:
        with socket.create_connection(("127.0.0.1", port), 2) as sock:
            sock.sendall(struct.pack("=IB", len(body), 0) + body)
            with contextlib.suppress(TimeoutError):  # The next store's port: nothing accepts yet.
                answers.append(len(sock.makefile("rb").read()))
    assert len(answers) == 2 and min(answers) == 0 and max(answers) < 64  # At most a challenge.
    assert job.end(host, other) == []
    assert (host.report["ignored_records"], other.report["ignored_records"]) == (8, 5)


def test_etcd_with_tls_and_client_certificates(nodes, etcd, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /O=test"
    names = ("-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key)
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    files = (f"--cert-file={cert}", f"--key-file={key}", f"--trusted-ca-file={cert}")
    cluster = etcd(scheme="https", flags=[*files, "--client-cert-auth"])
    job = nodes(MEETING, etcd=cluster)
    dead_first = f"--rdzv-endpoint=127.0.0.1:{free_port()},{cluster.endpoints}"
    trusting = (f"--rdzv-conf=cacert={cert},cert={cert},key={key}", dead_first)
    doubter = job.start("--rdzv-conf=protocol=https")
    assert job.end(job.start(*trusting), job.start(*trusting)) == []
    doubter.said("certificate verify failed")
    doubter.process.terminate()
    doubter.ends(143)
