"""Checkpoints as earlier releases have written them. tests/formats is never written again."""

import collections
import pathlib
import shutil

import torch
from harness import ROOT
from torch.utils.data import DataLoader

import regroup
from regroup.torch_compat import flag


def stored(name, tmp_path):
    flag.renew()
    return shutil.copytree(ROOT / "tests/formats" / name, tmp_path / "kept")


def test_batches_of_format_1_finish_their_epoch_through_a_further_resume(tmp_path):
    folder, seen = stored("checkpoint-1-batches", tmp_path), []
    for stop in (16, 20, 30):
        batches = regroup.Batches(DataLoader(range(20), 2, shuffle=True))
        kept = {"w": (held := torch.zeros(2))}
        for _ in regroup.State(batches=batches, kept=kept).steps(stop, directory=folder):
            seen.append(next(batches).tolist())
        assert kept["w"] is held and held.tolist() == [1, 1]
    assert seen[:6] == [[11, 15], [1, 18], [6, 16], [7, 0], [5, 4], [10, 8]]
    assert sorted(index for batch in seen[6:] for index in batch) == list(range(20))


def format_2(folder, stop):
    """Returns the batches that it saw before step `stop`, and its parts."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
    optimizer, kept, seen = torch.optim.Adam(model[1].parameters()), {"live": model[0].bias}, []
    loader = DataLoader(range(8), 2, shuffle=True, generator=torch.Generator().manual_seed(1))
    state = regroup.State(model=model, optimizer=optimizer, kept=kept)
    for _ in state.epochs(2, directory=folder, save_every=1, keep=1):
        for batch in state.batches(loader):
            if state.step == stop:
                return seen, model, optimizer, kept
            if state.step == 1:
                optimizer.add_param_group({"params": model[0].weight})
                model[0].bias.requires_grad_(False)
                kept["late"] = collections.deque([pathlib.Path("a")], 2)
            seen.append(batch.tolist())
    return seen, model, optimizer, kept


def test_format_2(tmp_path):
    seen, model, optimizer, kept = format_2(stored("checkpoint-2", tmp_path), 99)
    assert seen == format_2(None, 99)[0][5:]
    assert optimizer.param_groups[1]["params"][0] is model[0].weight
    assert kept["live"] is model[0].bias and not model[0].bias.requires_grad
    assert kept["late"] == collections.deque([pathlib.Path("a")])
