"""What a node does about a worker that holds code which has changed on disk."""

from msgspec.structs import replace

from regroup.core import actions as a
from regroup.core import config
from regroup.core import events as e
from regroup.core.node import ranks
from regroup.core.node.state import Failed
from regroup.core.spec import JobSpec, Place
from regroup.core.wire import messages as m

OWN, SHARED = m.Stale("x.py has changed"), m.Stale("torch has changed", in_template=True)
RELOAD = a.Template("reload")


def assigned(attempt, reload=False):
    return e.Assigned(None, Place(attempt, world_size=2, reload=reload))


class Driven:
    def __init__(self, *events, budget=3):
        self.now = 0.0
        self.node = ranks.new_node(JobSpec("id", ("t.py",), 2, max_restarts=budget), "host", 0.0)
        self.hear(m.Loaded(), *events)

    def hear(self, *events):
        for event in events:
            self.node, outputs = ranks.decide(self.node, event, self.now)
        return [output for output in outputs if not isinstance(output, a.Say)]

    def train(self):
        self.hear(*(e.FromWorker(r.worker, m.Attached(0, 1, True, True)) for r in self.node.ranks))
        self.now += config.STOCK_AFTER_S
        return self.hear(e.Tick())


def test_a_rank_with_stale_imports_gets_a_new_fork_under_the_same_fence():
    driven = Driven(assigned(0))
    driven.node = replace(driven.node, fence_at=9.0)
    assert driven.hear(e.FromWorker(1, OWN)) == [
        a.TellKeeper(1, m.Kill()),
        a.Fork(2),
        a.TellKeeper(2, m.Fence(9.0)),
        a.StartWorker(2, 1, cold=False),
    ]
    assert [rank.worker for rank in driven.node.ranks] == [
        0,
        2,
    ] and not driven.node.cannot_preimport
    driven.node = replace(driven.node, phase=Failed())
    assert driven.hear(e.FromWorker(0, OWN)) == [a.StartWorker(0, 0, cold=True)]


def test_a_stale_template_makes_one_start_cold_even_with_no_restart_left():
    driven = Driven(assigned(0), budget=0)
    assert driven.hear(e.FromWorker(1, SHARED)) == [a.StartWorker(1, 1, cold=True)]
    driven.hear(m.Pong())
    assert driven.train() == [RELOAD]
    driven.hear(m.Pong())
    assert not driven.node.template.loaded  # Or a slow import would pass for a stuck template.
    driven.hear(m.Loaded())
    assert not driven.node.cold and not driven.node.template.stale


def test_a_spare_gets_standbys_from_the_new_template():
    driven = Driven(e.Spare())
    kills = [a.TellKeeper(worker, m.Kill()) for worker in (0, 1)]
    assert driven.hear(e.FromWorker(0, SHARED)) == [*kills, RELOAD, a.Fork(2), a.Fork(3)]
    assert driven.hear(e.FromWorker(1, SHARED)) == []


def test_a_stale_standby_is_replaced_while_the_ranks_train():
    driven = Driven(assigned(0))
    driven.train()
    outputs = driven.hear(e.FromWorker(3, OWN))
    assert a.TellKeeper(3, m.Kill()) in outputs and a.Fork(4) in outputs and RELOAD not in outputs


def test_no_template_is_made_from_another_regroup():
    driven = Driven(assigned(0))
    driven.hear(e.FromWorker(0, replace(SHARED, with_regroup=True)))
    assert driven.node.cold and RELOAD not in driven.train()
    assert driven.hear(e.FromWorker(2, replace(SHARED, with_regroup=True))) == []


def test_an_edit_leaves_no_module_unfit():
    driven = Driven(assigned(0))
    driven.hear(e.FromWorker(0, m.WentCold("elsewhere", False, "moved", moved=True)))
    driven.hear(e.FromWorker(1, m.WentCold("reads X", False, "reads")))
    assert driven.node.cannot_preimport == {"reads"}
    driven.hear(assigned(1, reload=True))
    driven.hear(e.FromWorker(2, m.WentCold("reads Y", False, "edited")))
    assert not driven.node.cannot_preimport and not driven.node.cold
