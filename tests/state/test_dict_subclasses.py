"""A subclass of dict comes back with its attributes, however it holds them."""

import collections
import dataclasses

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import regroup
from regroup.state.capture import tree
from regroup.torch_compat import flag


class Mirror(dict):
    """As EasyDict: each item is also an attribute, and a list is copied on its way in."""

    def __setitem__(self, name, value):
        value = list(value) if isinstance(value, list) else value
        object.__setattr__(self, name, value)
        super().__setitem__(name, value)

    __setattr__ = __setitem__


class OrderedMirror(Mirror, collections.OrderedDict):
    pass


class Slotted(dict):
    __slots__ = ("__hidden", "count", "early", "late")


class Computed(dict):
    """As Munch."""

    __dict__ = property(dict)


@pytest.fixture(autouse=True)
def no_abort():
    flag.renew()


def save(folder, part, change):
    for _ in regroup.State(part=part).steps(1, directory=folder):
        change(part)


def restore(folder, part):
    assert regroup.State(part=part).restore(folder) == 1
    return part


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", [Mirror, OrderedMirror])
def test_an_attribute_that_is_an_item_stays_one_object(tmp_path, kind):
    def build():
        part = kind()
        part.losses, part.warming_up = [], True
        return part

    def change(part):
        part.losses.append(1)
        part.late, part.inner = [2], kind()
        part.inner.seen = [torch.ones(1)]
        del part["warming_up"], part.warming_up

    save(tmp_path, build(), change)
    back = build()
    held = back.losses
    restore(tmp_path, back)
    assert back.losses is back["losses"] is held and held == [1]
    assert back.late is back["late"] and back.inner.seen is back["inner"]["seen"]
    assert list(back) == list(vars(back)) == ["losses", "late", "inner"]
    dcp_to_torch_save(tmp_path / "step-00000001", tmp_path / "whole.pt")


def test_slots_are_attributes(tmp_path):
    def build():
        part = Slotted()
        part.count = part.early = part._Slotted__hidden = 0
        return part

    def change(part):
        part.count, part.late, part._Slotted__hidden = 3, [4], 5
        del part.early

    save(tmp_path, build(), change)
    back = restore(tmp_path, build())
    assert (back.count, back.late, back._Slotted__hidden) == (3, [4], 5)
    assert not hasattr(back, "early")


def test_only_data_that_the_snapshot_did_not_have_is_removed(tmp_path):
    class Meter(dict):
        def __init__(self):
            self.count, self.writer = 0, None

    save(tmp_path, Meter(), lambda part: setattr(part, "writer", print))
    back = Meter()
    back.best, back.show = 0.5, print
    assert vars(restore(tmp_path, back)) == {"count": 0, "writer": None, "show": print}


@dataclasses.dataclass(slots=True)
class Best:
    late: float = dataclasses.field(init=False)


class Tally(collections.defaultdict):
    pass


@pytest.mark.parametrize("kind", [Mirror, Slotted, Tally, Best])
def test_a_first_attribute_that_came_after_the_snapshot_is_removed(tmp_path, kind):
    save(tmp_path, {"inner": kind()}, lambda part: None)
    inner = kind()
    inner.late = 0.5
    assert restore(tmp_path, {"inner": inner})["inner"] is inner and not hasattr(inner, "late")


def test_items_that_a_property_shows_as_attributes_are_kept_once():
    assert len(tree.encode(Computed(weight=torch.ones(1)))[1]) == 1
