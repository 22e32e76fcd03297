import json

import pytest
from simulator.histories import history, short_logs

from regroup.core import trace


def lines_of(cluster, host, skip=0):
    steps = [step for step in cluster.history if step[1] == host][skip:]
    text = "".join(trace.event_lines(event, actions, now) for _, _, event, actions, _, now in steps)
    return (
        (trace.state_line(steps[0][4]) + text).encode().splitlines(keepends=True) if steps else []
    )


@pytest.mark.parametrize("seed", range(40))
def test_a_trace_replays_from_any_point(seed):
    cluster = history(seed, tracing=True)
    for machine in cluster.machines:
        for skip in (0, 10 + seed, 50 + 2 * seed):
            lines = lines_of(cluster, machine.host, skip)
            with short_logs():
                steps = list(trace.replay(lines))
            assert len(steps) == sum(b'"event":' in line for line in lines)
            assert [step.replayed for step in steps] == [step.recorded for step in steps]


def test_each_line_is_strict_json_and_a_cut_end_is_left_out():
    lines = lines_of(history(1, tracing=True), "host0")
    assert all(isinstance(json.loads(line, parse_constant=pytest.fail), dict) for line in lines)
    cut = list(trace.replay([*lines[:-1], lines[-1][:-9]]))
    assert len(cut) == len(list(trace.replay(lines))) - 1


@pytest.mark.parametrize("line", ["[]", "{}", "text", '{"protocol": 1, "state": {}}', "7"])
def test_what_is_no_trace_is_refused(line):
    with pytest.raises(ValueError, match="line 1"):
        list(trace.replay([line.encode() + b"\n"]))
