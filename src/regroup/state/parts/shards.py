"""A module under FSDP1 or ZeRO-3 as a part: this rank's flat shards, and its buffers."""

import weakref
from collections.abc import Iterator
from typing import Any

import msgspec
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from regroup.core.errors import StateError
from regroup.state.capture.tree import Path, key_of
from regroup.state.parts.accumulating import Accumulating
from regroup.state.parts.kinds import Flags, Part, Source, fits
from regroup.torch_compat import flat_shards
from regroup.torch_compat.flat_shards import Fsdp1, Member, Zero3

LAYOUT = "flat_layout"  # The key by which an export knows such a part.
# By shard: which it is, of how many, and what they hold together.
Layout = dict[str, tuple[int, int, list[Member]]]


class Shards(Part):
    fixed = True

    def __init__(self, name: str, thing: torch.nn.Module, sharding: Fsdp1 | Zero3) -> None:
        super().__init__(name, thing)
        self._sharding = sharding
        self.begin()

    def begin(self) -> None:
        self._modules = list(flat_shards.modules_of(self.thing))
        shards = self._sharding.shards().items()
        self._layout: Layout = {key: (one.number, one.of, one.members) for key, one in shards}
        self._encoded = msgspec.msgpack.encode(self._layout)

    def state(self) -> dict[str, Any]:
        shards = self._sharding.shards()
        if odd := sorted(shards.keys() ^ self._layout.keys()):
            raise self._added_or_removed(odd[0])
        return {
            "shards": {
                key: torch.nn.Parameter(one.data.detach(), one.trains)
                for key, one in shards.items()
            },
            "buffers": {key: buffer for key, _, _, buffer in self._buffers()},
            "extra": {key: module.get_extra_state() for key, module in self._with_extra_state()},
            "frozen": bytes([not p.requires_grad for p in self.thing.parameters()]),
            "eval": bytes([not module.training for _, module in self._modules]),
            LAYOUT: self._encoded,
        }

    def parameters(self) -> dict[str, torch.nn.Parameter]:
        return dict(self.thing.named_parameters())

    def flags(self) -> Flags:
        trains = {(name, "requires_grad"): p.requires_grad for name, p in self.parameters().items()}
        return trains | {(path.rstrip("."), "training"): x.training for path, x in self._modules}

    def spell(self, path: Path) -> str:
        return key_of((self.name, *path[1:]))

    def check(self, saved: Any, source: Source) -> None:
        kind, own = self._sharding.kind, self.state()
        if not (isinstance(saved, dict) and LAYOUT in saved):
            raise self._mismatch(f"it was not saved under {kind}")
        if not source.same_ranks:
            raise StateError(
                f"{self.name} is sharded by {kind}, which cannot be resharded; resume with the"
                " number of ranks that saved it"
            )
        layout = msgspec.msgpack.decode(saved[LAYOUT], type=Layout)
        for key in self._layout | layout:
            alike = layout.get(key) == self._layout.get(key)
            if not (alike and fits(saved["shards"][key], own["shards"][key])):
                raise self._mismatch(f"{key} has another shape or dtype, or is wrapped otherwise")
        for what in ("buffers", "extra"):
            if odd := sorted(saved[what].keys() ^ own[what].keys()):
                raise self._mismatch(f"only one of the two has {odd[0]}")

    def targets(self, saved: Any) -> dict[str, torch.Tensor]:
        self._sharding.release()
        own = self.state()
        return {
            info.key: own[what][key]
            for what in ("shards", "buffers")
            for key, info in saved[what].items()
            if info is not None and fits(info, own[what][key])
        }

    def load(self, state: Any) -> None:
        """The shards have been filled where they are."""
        for key, module, name, buffer in self._buffers():
            if state["buffers"][key] is not buffer:  # As when mixed precision has cast it.
                setattr(module, name, state["buffers"][key])
        for key, module in self._with_extra_state():
            module.set_extra_state(state["extra"][key])
        for parameter, frozen in zip(self.thing.parameters(), state["frozen"], strict=True):
            parameter.grad = None
            if parameter.requires_grad == frozen:
                parameter.requires_grad_(not frozen)
        if len(state["eval"]) == len(self._modules):
            for (_, module), evaluates in zip(self._modules, state["eval"], strict=True):
                module.training = not evaluates

    def _buffers(self) -> Iterator[tuple[str, torch.nn.Module, str, torch.Tensor | None]]:
        for prefix, module in self._modules:
            for name, buffer in flat_shards.buffers_of(module).items():
                yield prefix + name, module, name, buffer

    def _with_extra_state(self) -> Iterator[tuple[str, torch.nn.Module]]:
        for prefix, module in self._modules:
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
                yield f"{prefix}_extra_state", module


class FullyShardedModule(Shards):
    """Under FSDP1, whose optimizer is a part of its own."""

    def __init__(self, name: str, thing: torch.nn.Module) -> None:
        sharding = Fsdp1(name, thing)
        steps, own = [0], set(map(id, thing.parameters()))

        def count(optimizer: Any, *_: object) -> None:
            steps[0] += any(id(p) in own for g in optimizer.param_groups for p in g["params"])

        weakref.finalize(self, register_optimizer_step_post_hook(count).remove)
        self._accumulating = Accumulating(name, sharding.trained(), lambda: steps[0])
        super().__init__(name, thing, sharding)

    def state(self) -> dict[str, Any]:
        return super().state() | {"accumulating": self._accumulating.is_under_way}

    def hides_gradients(self) -> bool:
        return self._accumulating.holds_up_snapshot()

    def load(self, state: Any) -> None:
        super().load(state)
        self._accumulating.forget()
        if state["accumulating"]:
            self._accumulating.say_lost()
