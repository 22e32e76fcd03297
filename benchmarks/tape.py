"""All that one launcher was told, to be played to another in a process of its own, and timed.

Playing includes the encoding, compression and signatures of what it gets and sends, also its
rendezvous client's, and its report's JSON. It does not include system calls.
"""

import itertools
import json
import re
import struct
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from msgspec.msgpack import encode
from msgspec.structs import replace

import regroup.agent.loop  # noqa: F401  A launcher's memory includes its modules.
from regroup.core import actions as a
from regroup.core import events as e
from regroup.core.diagnosis.evidence import shifted
from regroup.core.launcher import Launcher, Parts
from regroup.core.wire import protocol as p
from regroup.core.wire import rendezvous as r
from regroup.core.wire import signing
from regroup.core.wire.peers import PeerMessage, Signed
from regroup.process.channel import decoder
from regroup.rendezvous import records
from regroup.report.verdict import news_lines, verdict_lines

KEY = b"k" * 32
_LENGTH = struct.Struct("=I")


class _Line(msgspec.Struct, array_like=True):
    phase: str
    now: float
    actions: int
    way: str
    raw: bytes
    number: int = 0  # The fact's term, or the entry's number.


class Tape:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def begin(self, parts: Parts) -> None:
        self._write(parts)

    def add(self, phase: str, now: float, event: e.Event, actions: int) -> None:
        match event:
            case r.Heard():
                told = records.Told(event.node, 0, now, event.fact)
                rest = "fact", records.pack(KEY, "", told), event.term
            case r.Entry():
                entry = records.StoredEntry(event.decisions, event.date)
                rest = "entry", records.pack(KEY, "", entry), event.number
            case PeerMessage():
                rest = "peer", encode(Signed(signing.sign(KEY, "", encode(event)))), 0
            case _:
                rest = "local", encode(event), 0
        self._write(_Line(phase, now, actions, *rest))

    def _write(self, record: object) -> None:
        raw = encode(record)
        self._file.write(_LENGTH.pack(len(raw)) + raw)


def play(file: BinaryIO) -> dict[str, float]:
    """CPU seconds by phase. What came at one moment is all decoded first, as in the agent."""
    raws, cpu_s = _read(file), Counter[str]()
    launcher = Launcher(decoder(Parts).decode(next(raws)))
    lines, written = map(decoder(_Line).decode, raws), None
    for (phase, now), group in itertools.groupby(lines, lambda line: (line.phase, line.now)):
        batch, began = list(group), time.process_time()
        events = [_received(line) for line in batch][::-1]
        for line in batch:
            actions = launcher.handle(events.pop(), now)
            if len(actions) != line.actions:
                raise SystemExit(f"{phase}: the launcher departs from its tape at {now} s")
            for action in actions:
                _send(action)
        if launcher.report is not written:
            written = launcher.report
            msgspec.json.format(msgspec.json.encode(written))
        cpu_s[phase] += time.process_time() - began
    return dict(cpu_s)


def _read(file: BinaryIO) -> Iterator[bytes]:
    while head := file.read(_LENGTH.size):
        yield file.read(*_LENGTH.unpack(head))


def _received(line: _Line) -> Any:
    if line.way == "local":
        return decoder(e.Event).decode(line.raw)
    if line.way == "peer":
        content = signing.verify(KEY, "", decoder(Signed).decode(line.raw).content)
        return decoder(PeerMessage).decode(content)
    if line.way == "entry":
        entry = records.unpack(KEY, "", line.raw, records.StoredEntry)
        return decoder(r.FromClient).decode(
            encode(r.Entry(line.number, entry.decisions, entry.date))
        )
    told = records.unpack(KEY, "", line.raw, records.Told)
    fact = told.fact
    if isinstance(fact, p.Collected | p.Cleared):
        fact = replace(fact, ranks=tuple(shifted(rank, 0.0) for rank in fact.ranks))
    return decoder(r.FromClient).decode(encode(r.Heard(line.number, told.node, fact)))


def _send(action: a.Action) -> None:
    match action:
        case a.SendToPeer() | a.SendToMember():
            encode(Signed(signing.sign(KEY, "", encode(action.message))))
        case a.TellProbes() | a.TellKeeper():
            encode(action.message)
        case a.Show(p.AttemptOver(verdict=p.Verdict() as verdict)):
            verdict_lines(verdict, 9)
        case a.Show():
            news_lines(action.decision)
        case r.Post() | r.Publish() | r.Summarise():
            records.pack(KEY, "", decoder(r.ToClient).decode(encode(action)))
        case r.Check() | r.Renew():
            decoder(r.ToClient).decode(encode(action))


if __name__ == "__main__":
    with open(sys.argv[1], "rb") as tape:
        figures = play(tape)
    # Unlike getrusage's, this peak does not begin at that of the process which has started us.
    peak_kb = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    print(json.dumps({**figures, "memory": int(peak_kb) * 1024}))
