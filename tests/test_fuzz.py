"""Every parser of ours gives a right answer or a clear refusal, whatever it is fed."""

import contextlib
import itertools
import json
import shutil
import socket
import struct
import tracemalloc
import zlib

import msgspec
import torch
from harness import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

import regroup
from regroup.cli import describe, flags
from regroup.core.diagnosis.evidence import Diagnostics as Said
from regroup.core.diagnosis.evidence import Raised, RankEvidence
from regroup.core.drill.faults import parse_fault
from regroup.core.job.assigning import Assignment, Member
from regroup.core.spec import Refusal
from regroup.core.wire import messages as m
from regroup.core.wire import protocol as p
from regroup.core.wire import signing
from regroup.process.channel import Channel
from regroup.rendezvous import records

ODD = ["", " ", "-", "--", "0", "1", "2", "-1", "1:2", "2:1", "0:1,1:3", "1e999", "nan", "9" * 5000]
ODD += ["٣", "²", "a=b", "a:1", "[::1]:5", "[", ":", ",", "c10d", "etcd", "kill:after=1", "\udcff"]
ODD += ["/dev/null", "SIGTERM,x", "join_timeout=1", "cert=/", "is_host=x", "\x1b[2J", "a\nb"]
VALUES = st.sampled_from(ODD) | st.text(st.characters(exclude_characters="\0"), max_size=6)
NAMES = [name for names, _, _ in flags._TORCHRUN + flags._OURS for name in names.split()]
# These two would ask torch about devices, in a process of its own.
SAFE_FLAGS = [name for name in NAMES if name not in ("--nproc-per-node", "--numa-binding")]
FLAGS = st.sampled_from(SAFE_FLAGS)
VARIABLES = [
    "PET_NNODES",
    "PET_TEE",
    "PET_MODULE",
    "PET_RDZV_CONF",
    "REGROUP_SECRET",
    "PYTHON_EXEC",
]
VARIABLES += ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "SLURM_STEP_NODELIST", "SLURM_STEP_ID"]


@settings(max_examples=600)
@given(
    st.lists(st.tuples(FLAGS, VALUES).map("=".join) | FLAGS | st.just("--nnodes=2"), max_size=3),
    st.dictionaries(st.sampled_from(VARIABLES), VALUES, max_size=1),
)
def test_the_command_line(words, variables):
    check_command_line(words, variables)


def test_every_flag_with_every_odd_value_on_two_nodes():
    for flag, value in itertools.product(SAFE_FLAGS, ODD):
        check_command_line(["--nnodes=2", f"{flag}={value}"], {})


def check_command_line(words, variables):
    try:
        spec, _ = describe.describe(*flags.parse([*words, "--", "train.py"], variables), variables)
    except Refusal as refusal:
        assert str(refusal) and refusal.status in (1, 2)
    else:
        assert (
            spec.command[-1] == "train.py" and 0 < spec.cluster.min_nodes <= spec.cluster.max_nodes
        )
        assert msgspec.msgpack.encode((spec.cluster, spec.terms, spec.run_id))


@settings(max_examples=400)
@given(
    st.sampled_from(["kill:", "raise:", "freeze", "x:"]),
    st.lists(st.tuples(st.sampled_from(["rank", "after", "every", ""]), VALUES), max_size=3),
)
def test_inject(kind, pairs):
    try:
        fault = parse_fault(kind + ",".join(map("=".join, pairs)))
    except ValueError as error:
        assert "must" in str(error) or "=" in str(error)
    else:
        times = [seconds for seconds in (fault.after_s, fault.every_s) if seconds is not None]
        assert times and all(0 <= seconds < float("inf") for seconds in times)
        assert fault.rank is None or fault.rank >= 0


@st.composite
def mangled(draw, whole):
    data = bytearray(whole)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.integers(0, 2))] = draw(st.binary(max_size=5))
    return bytes(data)


SAID = Said(raised=Raised("ValueError: x", "trace", at=1.0), status=1)
BODY = msgspec.msgpack.encode(m.Reported(SAID))
BOMBS = [b"\xdd\xff\xff\xff\xff", b"\x91" * 100_000, b"\x82\xa1x" + b"\x91" * 100_000]


@settings(max_examples=300)
@given(mangled(BODY) | st.sampled_from(BOMBS), st.sampled_from([0, 0, 0, 1, 2**31]), st.booleans())
def test_messages_from_workers(body, more, descriptor):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(struct.pack("=IB", len(body) + more, descriptor) + body)
        theirs.shutdown(socket.SHUT_WR)
        channel = Channel(ours, m.FromProbe)
        if taken := channel.take():
            assert isinstance(taken[0], m.FromProbe) and not more and not descriptor
        assert channel.take() is None and channel.ended


ENTRY = records.StoredEntry(
    (p.StartAttempt(1, (Assignment(Member("a"), 0),)), p.Finish("failed", 1)), 1.0
)
SIGNED = records.pack(b"key", "place", ENTRY)


@settings(max_examples=300)
@given(mangled(SIGNED), mangled(msgspec.msgpack.encode(ENTRY)) | st.sampled_from(BOMBS))
def test_records_from_the_backend(changed, content):
    found = records.unpack(b"key", "place", changed, records.StoredEntry)
    assert found == (ENTRY if changed == SIGNED else None)
    signed = signing.sign(b"key", "place", zlib.compress(content))
    assert isinstance(
        records.unpack(b"key", "place", signed, records.StoredEntry), records.StoredEntry | None
    )
    assert records.read_job_record(content) is None


def test_a_record_that_unpacks_to_far_more_is_dropped_in_bounded_memory():
    signed = signing.sign(b"key", "place", zlib.compress(bytes(200 << 20), 1))
    assert len(signed) < records.MAX_RECORD
    tracemalloc.start()
    found = records.unpack(b"key", "place", signed, records.StoredEntry)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found is None and peak < 40 << 20


def test_evidence_too_large_for_a_record_is_shortened_and_not_lost():
    noise = torch.randint(33, 127, (64, 30_000), dtype=torch.uint8).numpy()
    traces = (Raised("E", row.tobytes().decode()) for row in noise)
    ranks = tuple(
        RankEvidence(n, diagnostics=Said(raised=raised)) for n, raised in enumerate(traces)
    )
    signed = records.pack(
        b"key", "place", records.Told("a", 0, 0.0, p.Collected(0, "verdict", ranks))
    )
    assert len(records.unpack(b"key", "place", signed, records.Told).fact.ranks) == 64


STORED = ROOT / "tests/formats/checkpoint-1"
JUNK = st.sampled_from(
    [None, -1, 0, 1, 2**40, 2**70, "", "x", "kQ==", [], [2**40] * 2, [-1], {}, True]
)


def places(value, path=()):
    items = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else ()
    )
    return [path, *(place for key, item in items for place in places(item, (*path, key)))]


def resumed(folder):
    model, notes = torch.nn.Linear(3, 2), {}
    optimizer = torch.optim.AdamW(model.parameters())
    with contextlib.closing(
        regroup.State(model=model, optimizer=optimizer, notes=notes).steps(9, directory=folder)
    ) as steps:
        return next(steps), model.weight.tolist(), optimizer.state[model.bias]["step"].item(), notes


def test_a_stored_checkpoint_of_format_1_opens_whole(tmp_path):
    notes = {"best": 0.25, "seen": [0, 1, 2], "name": "é"}
    assert resumed(shutil.copytree(STORED, tmp_path / "kept")) == (3, [[0.5] * 3] * 2, 3, notes)


@settings(max_examples=200)
@given(
    st.data(), st.sampled_from(["regroup.json", "rank-0.json", "rank-0.json", "rank-1.json"]), JUNK
)
def test_a_checkpoints_own_metadata_with_checksums_that_fit(tmp_path, data, name, junk):
    step = shutil.copytree(STORED, tmp_path / "kept", dirs_exist_ok=True) / "step-00000003"
    inner = whole = json.loads((step / name).read_text())
    *path, last = data.draw(st.sampled_from(places(whole)[1:]))
    for key in path:
        inner = inner[key]
    inner[last] = junk
    (step / name).write_text(json.dumps(whole))
    if name != "regroup.json":
        index = json.loads((step / "regroup.json").read_text())
        index["crc32"][name] = zlib.crc32((step / name).read_bytes())
        (step / "regroup.json").write_text(json.dumps(index))
    try:
        found = resumed(step.parent)
    except regroup.StateError as error:
        assert "step-00000003" in str(error)
    else:
        assert found[:2] == (3, [[0.5] * 3] * 2)
